# Each main task serves the id of the boot in which the prestart task had last run when it started.
job "web" {
  group "web" {
    shutdown_delay = "2s"

    network {
      mode = "bridge"
      port "isolated" {
        static = 8080
        to     = 80
      }
      port "container" {
        static = 8081
        to     = 81
      }
    }

    task "prepare" {
      driver = "raw_exec"
      lifecycle {
        hook = "prestart"
      }
      config {
        command = "/bin/sh"
        args    = ["-c", "sleep 3; cp /proc/sys/kernel/random/boot_id $NOMAD_ALLOC_DIR/prepared; chmod 644 $NOMAD_ALLOC_DIR/prepared"]
      }
    }

    task "isolated" {
      driver = "exec"
      config {
        command = "/bin/busybox"
        args    = ["sh", "-c", "cat /alloc/prepared >/local/index.html; exec /bin/busybox httpd -f -p 80 -h /local"]
      }
      resources {
        cpu    = 200
        memory = 64
      }
    }

    task "container" {
      driver       = "docker"
      user         = "65534"
      kill_timeout = "1s"
      config {
        image   = "busybox:local"
        command = "/busybox"
        args    = ["sh", "-c", "/busybox cat /alloc/prepared >/local/index.html; exec /busybox httpd -f -p 81 -h /local"]
      }
      resources {
        cpu    = 400
        memory = 64
      }
    }
  }
}
