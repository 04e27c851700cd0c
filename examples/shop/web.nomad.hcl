# The application. Needs python3.

variable "release" { default = "1" }

job "web" {
  group "web" {
    count = 2

    update {
      canary           = 1
      auto_promote     = true
      auto_revert      = true
      min_healthy_time = "2s"
    }

    # Time for the proxy to stop sending requests to an allocation before it is stopped.
    shutdown_delay = "3s"

    network {
      port "http" {}
    }

    service {
      name     = "web"
      provider = "nomad"
      port     = "http"

      # The proxy sends requests only to `live` instances, so a canary gets none.
      tags        = ["live"]
      canary_tags = ["canary"]

      check {
        type     = "http"
        path     = "/"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "serve" {
      driver = "raw_exec"

      template {
        destination = "local/index.html"
        data        = "The shop, release ${var.release}\n"
      }

      config {
        command = "python3"
        args    = ["-m", "http.server", "--directory", "local", "--bind", "${NOMAD_IP_http}", "${NOMAD_PORT_http}"]
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }
  }
}
