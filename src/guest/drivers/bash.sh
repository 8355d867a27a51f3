# shellcheck shell=bash
# The bash driver. The protocol is described in mod.rs.
#
# The shell is interactive because only then does it survive an interrupt, an unset variable or
# a syntax error: it drops the line and shows the next prompt, which is when the cell is reported.
# Its own stdout and stderr lead nowhere; each cell gets the real ones from descriptors 63 and 64.

exec 60<&- 63>&1 >/dev/null
set +m +o history
unset HISTFILE MAILCHECK TMOUT
__cryobox_cell='' __cryobox_undo=''

# Takes the cell's number, then NAME=VALUE for each variable that lasts for this cell.
__cryobox_begin() {
    local __cryobox_variable __cryobox_name
    __cryobox_cell=$1
    for __cryobox_variable in "${@:2}"; do
        __cryobox_name=${__cryobox_variable%%=*}
        if [[ $__cryobox_name == CRYOBOX_RESEED ]]; then
            RANDOM=${__cryobox_variable#*=}
            continue
        fi
        __cryobox_undo+="unset $__cryobox_name;"
        if [[ -v $__cryobox_name ]]; then
            __cryobox_undo+="declare -g -${!__cryobox_name@a}g $__cryobox_name=${!__cryobox_name@Q};"
        fi
        export "${__cryobox_variable?}"
    done
    builtin printf '{"cell":%d}\n' "$1" >&62
}

# Under `set -e` a failure must end the cell, not the shell. This trap runs just before bash would
# exit, and returns instead: from each function and sourced file in turn, up to the prompt.
__cryobox_guard() {
    set -o errtrace
    # shellcheck disable=SC2154 # The trap assigns the variable itself.
    trap '{ __cryobox_status=$?
        if [[ $- == *e* && $BASHPID == "$$" ]]; then
            if [[ -n ${BASH_SOURCE[0]-} ]]; then return "$__cryobox_status"; else set +e; fi
        fi
    } 2>/dev/null' ERR
}

__cryobox_end() {
    local status=$?
    # `set -e` and a user's own ERR trap last for one cell: at the prompt they would end the shell.
    set +e
    __cryobox_guard
    eval "$__cryobox_undo"
    if [[ -n $__cryobox_cell ]]; then
        builtin printf '{"cell":%d,"finished":{"exit_code":%d}}\n' "$__cryobox_cell" "$status" >&62
    fi
    __cryobox_cell='' __cryobox_undo=''
}

# Read-only, so that sourcing a profile cannot silence the driver.
declare -gr PROMPT_COMMAND=__cryobox_end
