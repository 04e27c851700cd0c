//! Packs the binary's relocations where the C library can read them so. Unpacked they are a megabyte, which every agent,
//! keeper and command reads at its start and then keeps in memory.

use std::env;
use std::process::Command;

/// The first that reads `DT_RELR`.
const GLIBC_MIN: (u32, u32) = (2, 36);

fn glibc() -> Option<(u32, u32)> {
    let answer = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = answer.trim().strip_prefix("glibc ")?.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("HOST") == env::var_os("TARGET") && glibc() >= Some(GLIBC_MIN) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}
