# Fetches the shop's front page through the proxy, each night at half past two. Needs python3.

job "nightly" {
  type = "batch"

  periodic {
    crons            = ["30 2 * * *"]
    time_zone        = "Europe/Oslo"
    prohibit_overlap = true
  }

  after "proxy" { state = "healthy" }

  group "fetch" {
    max_run_duration = "10m"

    task "fetch" {
      driver = "raw_exec"

      template {
        destination = "local/fetch.py"
        once        = true
        data        = <<-T
          from urllib.request import urlopen

          {{ with index (nomadService "shop") 0 -}}
          print(urlopen("http://{{ .Address }}:{{ .Port }}/").read().decode(), end="")
          {{ end }}
        T
      }

      config {
        command = "python3"
        args    = ["local/fetch.py"]
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }
  }
}
