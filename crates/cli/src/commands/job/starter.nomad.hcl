# Run this on your own machine with `drover up`, or on a cluster with `drover job run`.

# Set it with -var greeting=...
variable "greeting" {
  default = "Hello"
}

job "example" {
  # A service is kept running. A "batch" job runs to its end, and a "system" job runs on every node.
  type = "service"

  # A group's tasks are placed together on one node, `count` times over.
  group "greeter" {
    count = 2

    # Only nodes that meet every constraint get a copy. `drover why example` explains the choice.
    constraint {
      attribute = "${attr.kernel.name}"
      value     = "linux"
    }

    task "greet" {
      # raw_exec runs a program of the node's, with no isolation.
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "while echo \"$GREETING from copy ${NOMAD_ALLOC_INDEX}\"; do sleep 2; done"]
      }

      env {
        GREETING = var.greeting
      }

      # The room that each copy is placed with, in MHz and MiB.
      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
