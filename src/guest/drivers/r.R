# The R driver. The protocol is described in mod.rs.

# Its parent is the base environment, so nothing that a cell defines can hide a function from it.
local(envir = new.env(parent = baseenv()), {
  outputs <- "/tmp/outputs"
  plots <- list()

  # The pipes are opened for each use, because a cell may call closeAllConnections.
  emit <- function(...) {
    events <- file("/proc/self/fd/62", "w", raw = TRUE)
    on.exit(close(events))
    writeLines(paste0(...), events, useBytes = TRUE)
  }

  next_request <- function() {
    requests <- file("/proc/self/fd/63", "r", raw = TRUE)
    on.exit(close(requests))
    readLines(requests, 1)
  }

  json <- function(lines) {
    if (is.null(lines)) return("null")
    text <- substr(iconv(enc2utf8(paste(lines, collapse = "\n")), "UTF-8", "UTF-8", sub = "?"), 1, 2^21)
    codes <- utf8ToInt(text)
    pieces <- intToUtf8(codes, multiple = TRUE)
    special <- codes < 32 | codes == 34 | codes == 92
    pieces[special] <- sprintf("\\u%04x", codes[special])
    paste0("\"", paste(pieces, collapse = ""), "\"")
  }

  open_plot <- function(...) {
    dir.create(outputs, showWarnings = FALSE, recursive = TRUE)
    stem <- tempfile("plot-", outputs)
    grDevices::png(paste0(stem, "-%03d.png"), width = 900, height = 650, res = 110)
    plots[[stem]] <<- grDevices::dev.cur()
  }

  # Returns the files of the plots that the cell drew on our devices.
  close_plots <- function() {
    for (device in plots) if (device %in% grDevices::dev.list()) try(grDevices::dev.off(device))
    files <- Sys.glob(sprintf("%s-*.png", names(plots)))
    plots <<- list()
    files
  }

  headline <- function(kind, condition) {
    call <- conditionCall(condition)
    is_ours <- is.null(call) || identical(call, quote(eval(expression, globalenv()))) || identical(call[[1]], quote(parse))
    paste0(kind, if (!is_ours) paste(" in", deparse(call)[1]), ": ", conditionMessage(condition))
  }

  # Only code that was parsed from a cell, or sourced, has references to its source.
  frame <- function(reference) {
    sprintf("  at %s:%d: %s", attr(reference, "srcfile")$filename, reference[1], as.character(reference)[1])
  }

  evaluate <- function(number, cell) {
    code <- readLines("/proc/self/fd/61", warn = FALSE, encoding = "UTF-8")
    expressions <- parse(text = code, srcfile = srcfilecopy(sprintf("<cell %s>", number), code))
    for (index in seq_along(expressions)) {
      expression <- expressions[[index]]
      cell$statement <- attr(expressions, "srcref")[[index]]
      result <- withVisible(eval(expression, globalenv()))
      show <- function() eval(quote(print(x)), list(x = result$value), globalenv())
      if (!result$visible) next
      if (index < length(expressions)) show() else cell$value <- utils::capture.output(invisible(show()))
    }
  }

  execute <- function(number) {
    cell <- new.env()
    on_warning <- function(condition) {
      if (getOption("warn") >= 2) return()
      if (getOption("warn") >= 0) cat(headline("Warning", condition), "\n", sep = "", file = stderr())
      tryInvokeRestart("muffleWarning")
    }
    on_error <- function(condition) {
      references <- c(list(cell$statement), lapply(sys.calls(), attr, "srcref"))
      cell$frames <- unique(vapply(Filter(Negate(is.null), references), frame, ""))
    }
    tryCatch(
      withCallingHandlers(allowInterrupts({
        emit("{\"cell\":", number, "}")
        evaluate(number, cell)
      }), warning = on_warning, error = on_error),
      error = function(condition) cell$error <- c(headline("Error", condition), utils::head(rev(cell$frames), 30)),
      interrupt = function(condition) cell$error <- "Interrupted"
    )
    cell
  }

  from_hex <- function(hex) {
    if (!nzchar(hex)) return("")
    starts <- seq(1, nchar(hex), by = 2)
    rawToChar(as.raw(strtoi(substring(hex, starts, starts + 1), 16L)))
  }

  set_variables <- function(values) {
    Sys.unsetenv(as.character(names(values)[is.na(values)]))
    if (any(!is.na(values))) do.call(Sys.setenv, as.list(values[!is.na(values)]))
  }

  # R does not record whether it was given a seed. withr sets one only for a while, as for a plot.
  seeded <- FALSE
  set_seed <- set.seed
  unlockBinding("set.seed", baseenv())
  assign("set.seed", envir = baseenv(), function(seed, ...) {
    set_seed(seed, ...)
    if (environmentName(topenv(parent.frame())) != "withr") seeded <<- !is.null(seed)
    invisible()
  })
  lockBinding("set.seed", baseenv())

  serve <- function(line) {
    words <- strsplit(line, " ", fixed = TRUE)[[1]]
    values <- vapply(sub(".*=", "", words[-1]), from_hex, "")
    names(values) <- sub("=.*", "", words[-1])
    is_seed <- names(values) == "CRYOBOX_RESEED"
    if (any(is_seed) && !seeded) set_seed(as.numeric(values[is_seed]) %% .Machine$integer.max)
    values <- values[!is_seed]
    earlier <- vapply(names(values), Sys.getenv, "", unset = NA_character_)
    # An interrupt that came after its cell had ended is still pending.
    tryCatch(allowInterrupts(Sys.sleep(0)), interrupt = identity)
    set_variables(values)
    cell <- execute(words[1])
    set_variables(earlier)
    images <- paste(vapply(close_plots(), json, ""), collapse = ",")
    flush(stdout())
    emit(
      "{\"cell\":", words[1], ",\"finished\":{\"exit_code\":", as.integer(!is.null(cell$error)),
      ",\"value\":", json(if (length(cell$value)) cell$value), ",\"error\":", json(cell$error),
      ",\"cut\":", tolower(sum(nchar(c(cell$value, cell$error), "bytes") + 1) > 2^21), ",\"images\":[", images, "]}}"
    )
  }

  options(device = open_plot, width = 120)
  suspendInterrupts(while (length(line <- next_request())) serve(line))
})
