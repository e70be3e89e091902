_tokenmill_with_models() {
    local line="${COMP_LINE:0:COMP_POINT}"
    local word="${line##* }" before="${line% *}" kept="" name
    _tokenmill "$@"
    case "${before##* }" in
        -m | --model | --draft | chat | serve | inspect | pull | rm | stop) [[ $word != -* ]] || return 0 ;;
        *) return 0 ;;
    esac
    # Bash replaces only what follows the last colon of a word.
    [[ $word == *:* && $COMP_WORDBREAKS == *:* ]] && kept="${word%:*}:"
    COMPREPLY=()
    while IFS= read -r name; do
        [[ $name == "$word"* ]] && COMPREPLY+=("$(printf %q "${name#"$kept"}")")
    done < <("$1" list --names 2>/dev/null)
    # With no model to offer, bash completes file names itself.
    return 0
}
complete -F _tokenmill_with_models -o bashdefault -o default tokenmill
