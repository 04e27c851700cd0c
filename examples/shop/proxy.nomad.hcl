# A proxy in front of the healthy instances of `web`. Needs nginx 1.20 or later.

variable "port" { default = 8080 }

job "proxy" {
  after "web" { state = "healthy" }

  group "proxy" {
    update {
      min_healthy_time = "2s"
    }

    network {
      port "http" { static = var.port }
    }

    service {
      name     = "shop"
      provider = "nomad"
      port     = "http"

      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "nginx" {
      driver      = "raw_exec"
      kill_signal = "SIGQUIT"

      # Rendered again whenever an instance is registered or deregistered. A signal makes nginx reload it.
      template {
        destination   = "local/nginx.conf"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"

        wait {
          min = "100ms"
          max = "1s"
        }

        data = <<-T
          daemon off;
          pid nginx.pid;
          error_log stderr;
          events {}

          http {
            access_log off;
            {{- range split " " "client_body proxy fastcgi uwsgi scgi" }}
            {{ . }}_temp_path tmp/{{ . }};
            {{- end }}

            upstream web {
              {{- range nomadService "live.web" }}
              server {{ .Address }}:{{ .Port }};
              {{- else }}
              server 127.0.0.1:1 down; # nginx refuses an empty list
              {{- end }}
            }

            server {
              listen {{ env "NOMAD_ADDR_http" }};
              location / { proxy_pass http://web; }
            }
          }
        T
      }

      env {
        PATH = "${PATH}:/usr/sbin"
      }

      config {
        command = "nginx"
        args    = ["-e", "stderr", "-p", ".", "-c", "local/nginx.conf"]
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }
  }
}
