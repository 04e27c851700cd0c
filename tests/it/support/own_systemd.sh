#!/bin/sh
# Runs its arguments, again whenever they end, beside a user's systemd that sees nothing of the machine's own.
# It must be the first process of new mount, PID and cgroup namespaces, so that all of it ends with this shell.
set -eu
[ $$ = 1 ] || { echo "start this with unshare --mount --pid --cgroup --mount-proc --fork" >&2; exit 1; }

mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
[ ! -e /dev/kmsg ] || mount --bind /dev/null /dev/kmsg
tr -d - </proc/sys/kernel/random/uuid >/run/id
mount --bind /run/id /etc/machine-id

export XDG_RUNTIME_DIR=/run/user/0
mkdir -p /run/stock /run/systemd/system /run/systemd/journald.conf.d /run/log/journal $XDG_RUNTIME_DIR/systemd/user
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n' >/run/systemd/journald.conf.d/own.conf
printf '[Unit]\nWants=dbus.service\n' >/run/stock/default.target
for target in basic sockets timers shutdown; do echo '[Unit]' >/run/stock/$target.target; done
printf '[Socket]\nListenStream=%%t/bus\n' >/run/stock/dbus.socket
# The bus has the system bus's limit on pending calls.
printf '<busconfig><include>%s</include><limit name="max_replies_per_connection">128</limit></busconfig>\n' \
    /usr/share/dbus-1/session.conf >/run/bus.conf
printf '[Unit]\nRequires=dbus.socket\n[Service]\nExecStart=dbus-daemon %s --address=systemd: --nofork\n' \
    --config-file=/run/bus.conf >/run/stock/dbus.service
# systemd runs its generators at each reload, so this one counts them in the file `reloads`.
mkdir /run/generators
printf '#!/bin/sh\necho >>"%s/reloads"\n' "$PWD" >/run/generators/count
chmod +x /run/generators/count

powerless="setpriv --bounding-set=-all --no-new-privs"
$powerless /lib/systemd/systemd-journald &
until [ -S /run/systemd/journal/stdout ]; do sleep 0.02; done
# The journal knows a user's units by this path.
group=/sys/fs/cgroup/user.slice/user-0.slice/user@0.service
mkdir -p $group
(
    echo 0 >$group/cgroup.procs
    export SYSTEMD_UNIT_PATH=$XDG_RUNTIME_DIR/systemd/user:/run/stock
    export SYSTEMD_GENERATOR_PATH=/run/generators SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/run/none
    exec $powerless /lib/systemd/systemd --user
) &
until busctl --user status org.freedesktop.systemd1 >/dev/null 2>&1; do sleep 0.02; done

while :; do "$@" || sleep 0.1; done
