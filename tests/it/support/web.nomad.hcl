variable "edition" { default = "1" }
job "web" {
  meta { team = "shop" }
  update {
    canary           = 1
    min_healthy_time = "10ms"
  }
  group "g" {
    scaling { max = 3 }
    network {
      port "http" {}
    }
    service {
      provider = "nomad"
      name     = "web"
      port     = "http"
    }
    task "t" {
      driver = "raw_exec"
      env { EDITION = var.edition }
      config {
        command = "/bin/sh"
        args    = ["-c", "echo hello; exec sleep 600"]
      }
      action "greet" {
        command = "/bin/echo"
        args    = ["greetings"]
      }
    }
  }
}
