#![no_main]

libfuzzer_sys::fuzz_target!(|data| cryobox::fuzz::archive(data));
