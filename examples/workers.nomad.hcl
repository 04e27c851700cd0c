# One task with three ports, all under one service name. Each is an instance of its own, with its own check.
#
#   drover up examples/workers.nomad.hcl
#   drover service info metrics
#   drover alloc exec -job workers rm local/b.ok    # only that instance leaves discovery

locals {
  workers = ["a", "b", "c"]
}

job "workers" {
  group "pool" {
    network {
      dynamic "port" {
        for_each = local.workers
        labels   = [port.value]
        content {}
      }
    }

    task "pool" {
      driver = "raw_exec"

      # This stands in for a program with several workers, each of which keeps a file for as long as it is healthy.
      config {
        command = "/bin/sh"
        args    = ["-c", "for worker in ${join(" ", local.workers)}; do touch local/${worker}.ok; done; exec sleep infinity"]
      }

      dynamic "service" {
        for_each = local.workers
        content {
          name     = "metrics"
          provider = "nomad"
          port     = service.value

          check {
            type     = "script"
            command  = "ls"
            args     = ["local/${service.value}.ok"]
            interval = "2s"
            timeout  = "2s"
          }
        }
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
