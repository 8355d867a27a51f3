//! The program. Its code is a library only so that the fuzz targets can link to it.

fn main() -> std::process::ExitCode {
    cryobox::main()
}
