//! The program carries these folders, and cargo would not notice a file that is added to them.

fn main() {
    println!("cargo::rerun-if-changed=scripts");
    println!("cargo::rerun-if-changed=images");
    println!("cargo::rerun-if-changed=src/api/console/page");
}
