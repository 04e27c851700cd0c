# A script in a job file, mixing shell variables with the file's and the node's. None needs escaping.
#
#   drover up examples/shell.nomad.hcl

variable "archive" { default = "photos.tar.gz" }

job "shell" {
  type = "batch"

  group "script" {
    task "script" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-c", <<-SH
          file=${var.archive}
          echo "from the file: ${file}"
          echo "from the node: ${node.datacenter}, ${NOMAD_JOB_NAME}"
          echo "from the shell: ${file%%.*}, ${colour:-plain}"
        SH
        ]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
