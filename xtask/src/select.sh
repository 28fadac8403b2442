#!/bin/sh
# select.sh 'MODULE...' BINARY [ARGUMENTS]: runs the tests of these modules that the arguments choose. A test binary's
# own filters cannot say that. The modules run one after another, since some tests in a guest need the whole machine.
modules=$1
shift
chosen=$("$@" --list) || exit
status=
for module in $modules; do
    names=$(printf '%s\n' "$chosen" | sed -n "s/^\($module::.*\): test\$/\1/p")
    [ -n "$names" ] || continue
    : "${status:=0}"
    # shellcheck disable=SC2086  # Each name is a word.
    "$@" --exact $names || status=1
done
[ -n "$status" ] || echo "No test of $modules is chosen by: $*" >&2
exit "${status:-1}"
