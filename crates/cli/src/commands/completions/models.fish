complete -c tokenmill -s m -l model -l draft -r -a '(tokenmill list --names 2>/dev/null)'
complete -c tokenmill -n '__fish_seen_subcommand_from chat serve inspect pull rm stop' -a '(tokenmill list --names 2>/dev/null)'
