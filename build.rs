//! Lays out the binary so that an agent maps little of it. Both steps are left out where the toolchain cannot take them.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// The first that reads `DT_RELR`.
const GLIBC_MIN: (u32, u32) = (2, 36);
/// Puts the code that every agent runs side by side, since the kernel maps the neighbours of each page that is touched.
const ORDER: &str = "start.ld";

fn glibc() -> Option<(u32, u32)> {
    let answer = String::from_utf8(Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?.stdout).ok()?;
    let mut numbers = answer.trim().strip_prefix("glibc ")?.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// The argument that applies [`ORDER`], if an empty program links with it. gold and mold read no such script.
fn ordering() -> Option<String> {
    let argument = format!("-T{}/{ORDER}", env::var("CARGO_MANIFEST_DIR").ok()?);
    let folder = PathBuf::from(env::var_os("OUT_DIR")?);
    fs::write(folder.join("empty.rs"), "fn main() {}").ok()?;
    let mut rustc = Command::new(env::var_os("RUSTC")?);
    rustc.current_dir(folder).args(["empty.rs", "--target", &env::var("TARGET").ok()?]);
    rustc.args(env::var("CARGO_ENCODED_RUSTFLAGS").ok()?.split_terminator('\x1f'));
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc.arg(format!("-Clink-arg={argument}")).output().ok()?.status.success().then_some(argument)
}

fn main() {
    println!("cargo::rerun-if-changed={ORDER}");
    // Unpacked, the relocations are a megabyte, which every agent, supervisor and command reads at its start.
    if env::var_os("HOST") == env::var_os("TARGET") && glibc() >= Some(GLIBC_MIN) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    if env::var("PROFILE").is_ok_and(|profile| profile == "release")
        && let Some(argument) = ordering()
    {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
