function __isoline_choices
    set -l words (commandline -opc)
    if test (count $words) -eq 1
        $words[1] --help | string replace -rf '^  ([a-z-]+) +' '$1'\t
    else if string match -q -- '-*' (commandline -ct)
        $words[1] $words[2] --help=names 2>/dev/null
    end
end
complete -c isoline -a '(__isoline_choices)'
