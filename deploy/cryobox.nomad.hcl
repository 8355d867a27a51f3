# Runs one host of a cryobox cluster on each Nomad client that has the meta key cryobox_state_dir.
# Those clients need raw_exec, and a max_kill_timeout of at least this job's kill_timeout. See
# docs/deploying.md.

variable "database" {
  type        = string
  description = "PostgreSQL's URL, without the password"
}

variable "bucket" {
  type        = string
  description = "The bucket's URL, as s3://BUCKET/PREFIX"
}

variable "public_url" {
  type        = string
  description = "The URL at which callers reach the load balancer"
}

variable "program" {
  type        = string
  description = "The path of cryobox on the clients. To upgrade, name another"
  default     = "/usr/local/bin/cryobox"
}

variable "runsc" {
  type        = string
  description = "The path of runsc on the clients"
  default     = "/usr/local/bin/runsc"
}

variable "memory_mb" {
  type        = number
  description = "The memory to reserve on each client. It does not bound the sandboxes"
  default     = 8192
}

variable "cpu_mhz" {
  type        = number
  description = "The CPU to reserve on each client"
  default     = 2000
}

variable "settings" {
  type        = string
  description = "More TOML for the top of the daemon's configuration"
  default     = ""
}

variable "http_settings" {
  type        = string
  description = "More TOML for its table [http], such as a domain"
  default     = ""
}

variable "cluster_settings" {
  type        = string
  description = "More TOML for its table [cluster]"
  default     = ""
}

job "cryobox" {
  # A host is its state folder, which cannot follow an allocation to another client.
  type = "system"

  constraint {
    attribute = "${meta.cryobox_state_dir}"
    operator  = "is_set"
  }

  # One at a time, so that the sandboxes of the host that stops have somewhere to go.
  update {
    max_parallel     = 1
    min_healthy_time = "10s"
    # Both include the time that the old daemon takes to stop.
    healthy_deadline  = "35m"
    progress_deadline = "40m"
  }

  group "host" {
    network {
      port "http" {
        static = 8750
      }
      port "cluster" {
        static = 8751
      }
    }

    # Nomad does not replace a system job's task once that has failed for good.
    restart {
      attempts = 10
      interval = "2m"
      delay    = "2s"
      mode     = "delay"
    }

    task "daemon" {
      # The daemon needs root, cgroups and loop devices, and isolates the sandboxes itself.
      driver = "raw_exec"

      config {
        command = var.program
        args    = ["serve"]
      }

      # The load balancer gets a moment to notice. Then the daemon moves its sandboxes away.
      shutdown_delay = "5s"
      kill_signal    = "SIGTERM"
      kill_timeout   = "30m"

      service {
        name     = "cryobox"
        provider = "nomad"
        port     = "http"

        # It fails without a lease and during a drain, neither of which calls for a restart.
        check {
          name     = "ready"
          type     = "http"
          path     = "/readyz"
          interval = "2s"
          timeout  = "2s"
        }

        check {
          name     = "alive"
          type     = "http"
          path     = "/healthz"
          interval = "10s"
          timeout  = "5s"

          # The daemon does not listen until its database answers.
          check_restart {
            limit = 6
            grace = "10m"
          }
        }
      }

      env {
        CRYOBOX_STATE_DIR = "${meta.cryobox_state_dir}"
        CRYOBOX_CONFIG    = "${NOMAD_TASK_DIR}/config.toml"
        CRYOBOX_RUNSC     = var.runsc
      }

      template {
        destination = "local/config.toml"
        data        = <<-TOML
          ${var.settings}

          [http]
          listen = "{{ env "NOMAD_ADDR_http" }}"
          allow_remote = true
          public_url = ${jsonencode(var.public_url)}
          ${var.http_settings}

          [cluster]
          database = ${jsonencode(var.database)}
          bucket = ${jsonencode(var.bucket)}
          address = "{{ env "NOMAD_ADDR_cluster" }}"
          name = "{{ env "node.unique.name" }}"
          ${var.cluster_settings}
        TOML
      }

      # Each item of the job's variable, such as PGPASSWORD, goes into the daemon's environment.
      template {
        destination = "secrets/environment"
        env         = true
        perms       = "600"
        # A restart would stop all hosts at once.
        change_mode = "noop"
        data        = <<-ENV
          {{ with nomadVar "nomad/jobs/cryobox" }}{{ range .Tuples }}
          {{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}
        ENV
      }

      resources {
        cpu    = var.cpu_mhz
        memory = var.memory_mb
      }
    }
  }
}
