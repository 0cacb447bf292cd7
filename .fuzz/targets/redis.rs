#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(nvmerail_server::redis(input)));
