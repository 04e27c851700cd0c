#!/bin/sh
# Runs every command that docs/compatibility.md says works, with whichever program is called `nomad`.
# The agent is server and client, with tokens on. PEERS are two servers that have not joined it yet.
# The working directory has web.hcl, which is support/web.nomad.hcl.
set -eux

# Runs a command, which must succeed and print something that fits the pattern.
says() {
    pattern=$1
    shift
    "$@" >said 2>&1 || { cat said; exit 1; }
    grep -Eq -- "$pattern" said || { cat said; exit 1; }
}

soon() {
    for _ in $(seq 300); do
        (says "$@") >/dev/null 2>&1 && return
        sleep 0.1
    done
    says "$@"
}

first='{{(index . 0).ID}}'
running='{{range .}}{{if eq .ClientStatus "running"}}{{println .ID}}{{end}}{{end}}'

says '^Nomad v1.11' nomad version
NOMAD_TOKEN=$(nomad acl bootstrap -t '{{.SecretID}}')
export NOMAD_TOKEN

# Access
echo 'namespace "*" { policy = "read" }' >read.hcl
nomad acl policy apply reader read.hcl
says reader nomad acl policy list
says 'policy = "read"' nomad acl policy info reader
role=$(nomad acl role create -name staff -policy reader -t '{{.ID}}')
nomad acl role update -description clerks "$role"
says staff nomad acl role list
says clerks nomad acl role info "$role"
accessor=$(nomad acl token create -name ci -policy reader -t '{{.AccessorID}}')
nomad acl token update -name builds "$accessor"
says builds nomad acl token list
says builds nomad acl token info "$accessor"
says management nomad acl token self
says reader nomad acl policy self -token "$(nomad acl token create -policy reader -t '{{.SecretID}}')"
nomad acl token delete "$accessor"
nomad acl role delete "$role"
nomad acl policy delete reader
nomad namespace apply -description tills shop
says shop nomad namespace list
says tills nomad namespace status shop
says tills nomad namespace inspect shop
nomad namespace delete shop

# Variables
for form in hcl json; do
    nomad var init -out $form
    nomad var put -force -in $form a/b @spec.nv.$form colour=red
done
says '^red$' nomad var get -item colour a/b
says a/b nomad var list
says held nomad var lock a/lock echo held
nomad var purge a/b
says 'hello|value' nomad var lock a/b @spec.nv.hcl nomad var get a/b

# Nodes
node=$(nomad node status -quiet)
says solo nomad node status -verbose -stats "$node"
says :4647 nomad node config -servers
nomad node meta apply rack=r7
says r7 nomad node meta read
nomad node eligibility -disable "$node"
nomad node drain -enable -yes "$node"
nomad node eligibility -enable "$node"
says . nomad node intro create
nomad node pool init
nomad node pool apply pool.nomad.hcl
says example nomad node pool list
says example nomad node pool info example
says solo nomad node pool nodes default
nomad node pool delete example
nomad volume init -type host
cat >data.hcl <<'END'
type = "host"
name = "data"
plugin_id = "mkdir"
END
nomad volume create data.hcl
volume=$(nomad volume status -type host -t "$first")
says data nomad volume status -type host "$volume"
nomad volume delete -type host "$volume"
mkdir existing
printf 'type = "host"\nname = "existing"\nnode_id = "%s"\nhost_path = "%s"\n' "$(nomad node status -t "$first")" "$PWD/existing" >existing.hcl
nomad volume register existing.hcl
cat >owner.hcl <<'END'
job "owner" {
  group "g" {
    volume "v" {
      type   = "host"
      source = "existing"
    }
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/sleep"
        args    = ["600"]
      }
    }
  }
}
END
nomad job run -detach owner.hcl
says owner nomad volume claim list -job owner
nomad volume claim delete -y "$(nomad volume claim list -t "$first")"
nomad job stop -detach -purge owner

# Jobs
nomad job init -short
nomad fmt example.nomad.hcl
nomad job validate web.hcl
nomad job plan web.hcl || test $? = 1
nomad job run web.hcl
says running nomad job status web
says web nomad status web
says hello nomad job inspect web
says web nomad node pool jobs default
says greetings nomad job action -job web -group g -task t greet
nomad job tag apply -name good -version 0 web
says good nomad job history -p web
nomad job tag unset -name good web
nomad job eval -detach web
says web nomad eval list
says web nomad eval status "$(nomad eval list -job web -t "$first")"
says web nomad scaling policy list
says 'Max' nomad scaling policy info "$(nomad scaling policy list -t "$first")"
says '/ui/jobs/web' nomad ui -show-url web

alloc=$(nomad job allocs -t "$running" web)
says running nomad alloc status -stats "$alloc"
nomad alloc checks "$alloc"
soon hello nomad alloc logs "$alloc"
says t.stdout.0 nomad alloc fs "$alloc" alloc/logs
says inside nomad alloc exec "$alloc" /bin/echo inside
nomad alloc signal -s SIGCONT "$alloc"
nomad alloc restart "$alloc"
soon running nomad alloc status -t '{{(index .TaskStates "t").State}}' "$alloc"
nomad job restart -yes -on-error=fail web
# A node registers a service just after it reports the task running.
soon web nomad service list
soon 127.0.0.1 nomad service info web
nomad service delete web "$(nomad service info -t "$first" web)"
nomad alloc stop -detach "$alloc"
soon complete nomad alloc status -t '{{.ClientStatus}}' "$alloc"

# Submits an edition, and names its deployment once the canary is healthy.
roll() {
    nomad job run -detach -var "edition=$1" web.hcl
    soon "^$2 1\$" nomad job deployments -latest -t '{{.JobVersion}} {{(index .TaskGroups "g").HealthyAllocs}}' web
    deployment=$(nomad job deployments -latest -t '{{.ID}}' web)
}
roll 2 1
says web nomad deployment list
nomad deployment pause "$deployment"
says paused nomad deployment status "$deployment"
nomad deployment resume -detach "$deployment"
nomad deployment promote -detach "$deployment"
soon successful nomad deployment status -t '{{.Status}}' "$deployment"
roll 3 2
nomad job promote -detach web
soon successful nomad deployment status -t '{{.Status}}' "$deployment"
nomad job scale web 2
says 2 nomad job scaling-events web
roll 4 4
nomad deployment fail -detach "$deployment"
nomad job revert -detach web 3
nomad job stop -detach web
nomad job start -detach web
nomad job stop -purge -detach web

for kind in 'parameterized {}' 'periodic { crons = ["@yearly"] }'; do
    nomad job run - <<END
job "${kind%% *}" {
  type = "batch"
  $kind
  group "g" {
    task "t" {
      driver = "raw_exec"
      config { command = "/bin/true" }
    }
  }
}
END
done
nomad job dispatch parameterized
nomad job periodic force periodic

# The cluster
says leader nomad agent-info
says solo nomad operator api /v1/nodes
echo '{"Text": "erio", "Context": "jobs"}' | says periodic nomad operator api /v1/search/fuzzy
says . nomad operator metrics
nomad operator scheduler set-config -scheduler-algorithm spread
says spread nomad operator scheduler get-config
says '=$' nomad operator gossip keyring generate
key=$(nomad operator api /v1/operator/keyring/keys | grep -Eo '[0-9a-f-]{36}')
nomad operator root keyring rotate -now -full
says active nomad operator root keyring list
nomad operator root keyring remove -force "$key"
nomad operator debug -duration 1s -interval 1s
timeout 1 nomad monitor -log-level debug || test $? = 124
nomad system gc
nomad system reconcile summaries
soon 'No running jobs|No jobs|periodic' nomad job status
nomad operator snapshot save backup.snap
nomad operator snapshot restore backup.snap

# shellcheck disable=SC2086
nomad server join $PEERS
soon 'Tolerance *[=:] 1' nomad operator autopilot health
says second nomad server members
nomad operator raft transfer-leadership -peer-address "$(nomad operator api /v1/status/leader | tr -d '"')"
nomad server force-leave second.global
nomad operator raft remove-peer -peer-id "$(nomad operator raft list-peers | awk '/^third/ { print $2 }')"
