job "hello" {
  group "hello" {
    count = 1

    task "greet" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args    = ["-c", "while sleep 1; do date; done"]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
