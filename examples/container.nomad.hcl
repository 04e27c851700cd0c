# drover up examples/container.nomad.hcl, then open http://127.0.0.1:8080

variable "image" { default = "busybox:1.36" }
variable "port" { default = 8080 }

job "site" {
  group "web" {
    network {
      port "http" {
        static = var.port
        to     = 80
      }
    }

    task "server" {
      driver = "docker"

      config {
        image   = var.image
        ports   = ["http"]
        init    = true
        command = "sh"
        args    = ["-c", "echo Hello from ${NOMAD_ALLOC_NAME} > /local/index.html; exec httpd -f -v -h /local"]
      }

      resources {
        cpu    = 100
        memory = 32
      }
    }
  }
}
