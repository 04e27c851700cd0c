//! Lets a container join a network namespace that Docker did not make.
//!
//! Docker can only put a container into the namespace that another container's process is in. So the task gets an
//! anchor: a container whose program moves itself into the group's namespace, and sleeps. Its image is made on the spot,
//! from the few instructions below, so nothing is pulled.

use std::io;
use std::path::Path;

use bytes::Bytes;
use serde_json::{Value, json};

const PROGRAM: &str = "anchor";
/// Where the program finds the namespace.
const NAMESPACE: &str = "/net";

// Each version opens `/net` and calls `setns`. Then it writes a newline and sleeps for ever, or exits with 1.
#[cfg(target_arch = "x86_64")]
macro_rules! instructions {
    () => {
        "lea rdi, [rip + 4f]; xor esi, esi; mov eax, {open}; syscall
         mov edi, eax; mov esi, {network}; mov eax, {setns}; syscall
         mov edi, 1; test eax, eax; jnz 3f
         lea rsi, [rip + 5f]; mov edx, 1; mov eax, {write}; syscall
         2: mov eax, {sleep}; syscall; jmp 2b
         3: mov eax, {exit}; syscall"
    };
}
#[cfg(target_arch = "x86_64")]
mod machine {
    pub(super) use libc::{EM_X86_64 as ELF, SYS_open as OPEN, SYS_pause as SLEEP};
}

#[cfg(target_arch = "aarch64")]
macro_rules! instructions {
    () => {
        "mov x0, #0; adr x1, 4f; mov x2, #0; mov x8, #{open}; svc #0
         mov x1, #{network}; mov x8, #{setns}; svc #0
         cbnz x0, 3f
         mov x0, #1; adr x1, 5f; mov x2, #1; mov x8, #{write}; svc #0
         2: mov x0, #0; mov x1, #0; mov x2, #0; mov x3, #0; mov x8, #{sleep}; svc #0; b 2b
         3: mov x0, #1; mov x8, #{exit}; svc #0"
    };
}
#[cfg(target_arch = "aarch64")]
mod machine {
    pub(super) use libc::{EM_AARCH64 as ELF, SYS_openat as OPEN, SYS_ppoll as SLEEP};
}

const CODE_BYTES: usize = 256;

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
std::arch::global_asm!(
    ".pushsection .rodata.drover_anchor, \"a\"",
    ".balign 4",
    ".globl drover_anchor",
    "drover_anchor:",
    instructions!(),
    "4: .asciz \"/net\"",
    "5: .byte 10",
    ".org drover_anchor + {size}",
    ".popsection",
    open = const machine::OPEN,
    setns = const libc::SYS_setns,
    network = const libc::CLONE_NEWNET,
    write = const libc::SYS_write,
    sleep = const machine::SLEEP,
    exit = const libc::SYS_exit,
    size = const CODE_BYTES,
);

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn program() -> io::Result<Vec<u8>> {
    // SAFETY: it is defined above, as read-only data that is padded to this length.
    unsafe extern "C" {
        safe static drover_anchor: [u8; CODE_BYTES];
    }
    Ok(executable(machine::ELF, &drover_anchor))
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn program() -> io::Result<Vec<u8>> {
    Err(io::Error::other("a container can join its group's network only on amd64 and arm64"))
}

/// A little-endian ELF file of one segment, which starts at `code`.
fn executable(machine: u16, code: &[u8]) -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const HEADER: u64 = 64;
    const SEGMENT: u64 = 56;

    let (kind, size) = (libc::ET_EXEC.into(), HEADER + SEGMENT + code.len() as u64);
    let entry = BASE + HEADER + SEGMENT;
    // Each field's value and width, in the order of `Elf64_Ehdr` and `Elf64_Phdr`.
    let header = [(kind, 2), (machine.into(), 2), (1, 4), (entry, 8), (HEADER, 8), (0, 8), (0, 4)];
    let tables = [(HEADER, 2), (SEGMENT, 2), (1, 2), (0, 6)];
    let (load, flags) = (libc::PT_LOAD.into(), (libc::PF_R | libc::PF_X).into());
    let segment = [(load, 4), (flags, 4), (0, 8), (BASE, 8), (BASE, 8), (size, 8), (size, 8), (0x1_0000, 8)];
    let fields = header.into_iter().chain(tables).chain(segment);
    let fields = fields.flat_map(|(value, width): (u64, usize)| value.to_le_bytes().into_iter().take(width));
    b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".iter().copied().chain(fields).chain(code.iter().copied()).collect()
}

/// The files of the anchor's image, as a tar archive.
pub(super) fn files() -> io::Result<Bytes> {
    let (program, mut header, mut archive) = (program()?, tar::Header::new_gnu(), tar::Builder::new(Vec::new()));
    header.set_size(program.len() as u64);
    header.set_mode(0o555);
    archive.append_data(&mut header, PROGRAM, &program[..])?;
    Ok(archive.into_inner()?.into())
}

/// The request for an anchor. It takes over the settings that Docker reads from the owner of a container's network.
pub(super) fn split_off(task: &mut Value, image: &str, namespace: &Path) -> Value {
    let mut anchor = json!({
        "Image": image,
        "Entrypoint": [format!("/{PROGRAM}")],
        "Labels": task["Labels"],
        "Hostname": task["Hostname"].take(),
        "StopSignal": "SIGKILL",
        "HostConfig": {
            "NetworkMode": "none",
            "CapDrop": ["ALL"],
            "CapAdd": ["CAP_SYS_ADMIN"],
            "UsernsMode": "host",
            "Init": false,
            "SecurityOpt": ["label=disable"],
            "LogConfig": { "Type": "json-file" },
            "Mounts": [{ "Type": "bind", "Source": namespace.display().to_string(), "Target": NAMESPACE }],
        },
    });
    for key in ["Dns", "DnsSearch", "DnsOptions", "ExtraHosts"] {
        anchor["HostConfig"][key] = task["HostConfig"][key].take();
    }
    anchor
}
