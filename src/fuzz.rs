//! The bodies of the fuzz targets, which `scripts/fuzz.sh` runs. Each takes any bytes, and panics
//! if a parser breaks one of its rules.

pub use crate::api::mcp::fuzz::arguments;
pub use crate::archive::fuzz::archive;
pub use crate::image::fuzz::unpack;
pub use crate::network::fuzz::{dns, rules, sniff};
pub use crate::wire::fuzz::frames;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn every_seed_and_past_finding_passes() {
        let names = ["archive", "arguments", "dns", "frames", "rules", "sniff", "unpack"];
        let targets = [archive, arguments, dns, frames, rules, sniff, unpack];
        for (name, target) in names.into_iter().zip(targets) {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(name);
            for seed in fs::read_dir(folder).unwrap() {
                let path = seed.unwrap().path();
                println!("{path:?}");
                target(&fs::read(path).unwrap());
            }
        }
    }
}
