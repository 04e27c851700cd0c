# Uses every kind of block. It is read, never run.
job "kitchen" {
  name        = "Kitchen sink"
  datacenters = ["east-*"]
  priority    = 60

  ui {
    description = "All of it"
    link {
      label = "Docs"
      url   = "https://example.com/docs"
    }
  }
  after "db" { state = "healthy" }
  periodic { crons = ["@daily"] }
  parameterized { max_concurrent = 2 }
  multiregion {
    strategy { max_parallel = 1 }
    region "west" { count = 2 }
  }
  update { stagger = "1m" }
  migrate { overlap = true }
  reschedule { delay = "10s" }
  vault { role = "kitchen" }
  constraint { distinct_hosts = true }
  affinity {
    attribute = node.class
    regexp    = "^big"
    weight    = -20
  }
  spread {
    attribute = meta.rack
    target "r1" { percent = 40 }
  }

  group "stove" {
    max_run_duration = "1h"
    meta { heat = 11 }
    consul { partition = "p" }
    disconnect { lost_after = "2m" }
    ephemeral_disk { sticky = true }
    scaling {
      min = 2
      max = 5
      policy {
        check "load" { target = 0.5 }
      }
    }
    volume "pantry" {
      type   = "csi"
      source = "pantry"
      mount_options { fs_type = "ext4" }
    }
    network {
      mode = "bridge"
      port "web" { to = 80 }
      port "admin" { static = 8100 }
      dns { servers = ["192.0.2.1"] }
      cni { args = { a = "b" } }
    }
    service {
      port = "web"
      weights { passing = 3 }
      check_restart { limit = 2 }
      check {
        type     = "http"
        interval = "5s"
        header { Accept = ["text/plain"] }
      }
      connect {
        sidecar_task {
          resources { cpu = 50 }
        }
        sidecar_service {
          proxy {
            transparent_proxy { exclude_outbound_ports = [53] }
            expose {
              path { path = "/metrics" }
            }
            upstreams {
              destination_name = "db"
              mesh_gateway { mode = "local" }
            }
          }
        }
        gateway {
          proxy {
            envoy_gateway_bind_addresses "all" { port = 8443 }
          }
          ingress {
            tls {
              sds { cluster_name = "sds" }
            }
            listener {
              service {
                request_headers { remove = ["Cookie"] }
              }
            }
          }
          terminating {
            service { name = "legacy" }
          }
          mesh {}
        }
      }
    }

    task "cook" {
      driver      = "docker"
      kill_signal = "SIGQUIT"
      config {
        image  = "cook:1"
        ratio  = 1.5
        offset = -1
      }
      lifecycle { hook = "poststart" }
      logs { max_files = 2 }
      identity { env = true }
      identity { name = "other" }
      action "taste" { command = "spoon" }
      artifact { source = "https://example.com/recipe.tar.gz" }
      template {
        destination         = "local/menu"
        missing_key_timeout = "1m"
        wait { min = "1s" }
        change_script { command = "reload" }
      }
      secret "salt" { provider = "nomad" }
      schedule {
        cron { start = "0 9 * * * *" }
      }
      csi_plugin { id = "plugin" }
      dispatch_payload { file = "order" }
      volume_mount { propagation_mode = "host-to-task" }
      scaling "cpu" { max = 500 }
      resources {
        numa { affinity = "prefer" }
        device "gpu" { count = 2 }
      }
    }
  }
}
