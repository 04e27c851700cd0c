# A cluster of this machine alone. It listens only on loopback, and its API needs a token:
#
#   systemctl enable --now drover
#   drover acl bootstrap
#
# For a cluster of several machines, replace these settings before the first start.
# /usr/share/doc/drover/docs/cluster.md shows how, and `drover doctor` checks the result.

data_dir = "/var/lib/drover"

server {
  enabled          = true
  bootstrap_expect = 1
}

client {
  enabled = true
}

# With this, whoever may submit a job or a unit file may run anything here as root.
#
# plugin "raw_exec" {
#   config { enabled = true }
# }
