_tokenmill_with_models() {
    case $words[CURRENT-1] in
        -m | --model | --draft | chat | serve | inspect | pull | rm | stop)
            compadd -- ${(f)"$($words[1] list --names 2>/dev/null)"} ;;
    esac
    _tokenmill "$@"
}
compdef _tokenmill_with_models tokenmill
