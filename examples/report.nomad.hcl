# Batch work whose template needs a variable. Until that exists the job says what it lacks, and holds no CPU or memory.
#
#   drover agent -dev
#   drover job run examples/report.nomad.hcl            # names the missing variable, and exits 2
#   drover var put nomad/jobs/report to=accounts        # it starts by itself
#   drover job logs report

job "report" {
  type = "batch"

  group "send" {
    task "send" {
      driver = "raw_exec"

      template {
        destination = "secrets/env"
        env         = true
        data        = <<-T
          TO={{ with nomadVar "nomad/jobs/report" }}{{ .to | toJSON }}{{ end }}
        T

        # The task fails after waiting this long. With `error_on_missing_key = true` it would fail at once.
        missing_key_timeout = "10m"
      }

      config {
        command = "/bin/sh"
        args    = ["-c", "echo \"report sent to $TO\""]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
