#!/usr/bin/env bash
# Runs at each boot of the guest that scripts/test-vm makes. The file `boots` says how far it has come.
set -euo pipefail

fail() {
    echo "FAILED: $1"
    drover why web || true
    journalctl --boot --unit=drover --no-pager --lines=60
    exec systemctl poweroff
}
trap 'fail "line $LINENO: $BASH_COMMAND"' ERR
set -o errtrace

await() {
    local ends=$((SECONDS + 240))
    until "$@" >/dev/null 2>&1; do
        [ "$SECONDS" -lt "$ends" ] || fail "not in time: $*"
        sleep 1
    done
}

# Whether the task on this port started after the prestart task had run in this boot.
is_prepared() {
    [ "$(curl --silent --max-time 5 "http://10.0.2.15:$1")" = "$(cat /proc/sys/kernel/random/boot_id)" ]
}

await_jobs() {
    await is_prepared 8080
    await is_prepared 8081
    await systemctl is-active ticker.service
    await drover why web
    [ "$(pgrep --count --full 'httpd -f -p 8[01] ')" = 2 ]
    echo "ok: the jobs run $1"
}

processes() {
    pgrep --full 'httpd -f -p 8[01] |sleep 9999'
}

# A task's share of the CPUs counts against containers only if their cgroups are siblings.
check_cgroups() {
    local pid cgroup
    for pid in $(pgrep --full 'httpd -f -p 8[01] '); do
        cgroup=/sys/fs/cgroup$(cut --delimiter=: --fields=3 "/proc/$pid/cgroup")
        [[ $cgroup = /sys/fs/cgroup/drover.slice/* ]]
        [ "$(cat "$cgroup/memory.max")" = $((64 << 20)) ]
        [ "$(cat "$cgroup/cpu.weight")" -lt 100 ]
    done
    echo "ok: tasks and containers are limited in one slice"
}

first_boot() {
    [ "$(stat --file-system --format=%T /sys/fs/cgroup)" = cgroup2fs ]
    dpkg --install drover.deb
    # The other checks still run after a failed test. Debian has no Consul.
    xargs --arg-file=filters ./it --include-ignored --test-threads=2 --color=never --skip consul || touch failed

    echo 'plugin "raw_exec" { config { enabled = true } }' >/etc/drover.d/test.hcl
    systemctl enable --now drover
    drover acl bootstrap -t '{{.SecretID}}' >token
    DROVER_TOKEN=$(cat token)
    tar --create --directory=/bin busybox | docker import - busybox:local
    printf '[Service]\nExecStart=/bin/sleep 9999\n' >ticker.service
    drover job run -detach web.nomad.hcl
    drover fleet start ticker.service
    await_jobs "from the package"
    check_cgroups

    local before
    before=$(processes)
    systemctl restart drover
    systemctl daemon-reload
    await_jobs "after a restart of the agent"
    [ "$(processes)" = "$before" ]
    check_cgroups

    iptables --table nat --flush
    await_jobs "after a flush of the firewall"
    systemctl reboot
}

second_boot() {
    await_jobs "after a reboot"
    check_cgroups
    sync boots
    echo b >/proc/sysrq-trigger
}

third_boot() {
    await_jobs "after a power cut"
    drover job stop web
    drover fleet destroy ticker.service
    await bash -c "! pgrep --full 'httpd -f -p 8[01] |slee[p] 9999' && ! iptables-save | grep drover-"
    echo "ok: nothing is left of stopped jobs"
    [ -e failed ] || echo "All checks in the guest have passed."
    systemctl poweroff
}

export DROVER_TOKEN
[ ! -e token ] || DROVER_TOKEN=$(cat token)
echo >>boots
case $(wc --lines <boots) in
1) first_boot ;;
2) second_boot ;;
*) third_boot ;;
esac
