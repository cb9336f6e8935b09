#compdef isoline
if ((CURRENT == 2)); then
  compadd -- ${(f)"$($words[1] --help | sed -n 's/^  \([a-z-]*\) .*/\1/p')"}
elif [[ $PREFIX == -* ]]; then
  compadd -- ${(f)"$($words[1] $words[2] --help=names 2>/dev/null)"}
else
  _files
fi
