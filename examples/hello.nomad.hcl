# drover up examples/hello.nomad.hcl
job "hello" {
  type = "batch"

  group "greeting" {
    task "say" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        # drover fills in the names that it knows. ${word} is a shell variable, and reaches the shell unchanged.
        args = ["-c", "word=Hello; echo \"${word} from ${node.unique.name}!\""]
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
