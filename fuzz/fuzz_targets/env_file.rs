#![no_main]

#[path = "../../tests/it/parsers/checks.rs"]
mod checks;

libfuzzer_sys::fuzz_target!(|text: &str| checks::env_file(text));
