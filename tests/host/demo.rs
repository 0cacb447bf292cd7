//! `nvmerail demo` in the worst place that a newcomer may run it.
#![allow(unsafe_code)]

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use common::program::{program_path, run};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const NOBODY: u32 = 65_534;

/// Refuses `io_uring_setup`, as a container's default seccomp profile does.
fn block_io_uring() -> io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter { code: u16::try_from(code).unwrap(), jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, u32::try_from(libc::SYS_io_uring_setup).unwrap()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.cast_unsigned()),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true)?;
    // SAFETY: the program and its steps outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Runs the demo as an ordinary user with 8 MiB of lockable memory, and returns what it printed.
fn demo(temporary_folder: &str, without_io_uring: bool) -> String {
    // That user may not be able to enter the checkout.
    let copy = tempfile::tempdir().unwrap();
    let scratch = tempfile::tempdir_in(temporary_folder).unwrap();
    for folder in [&copy, &scratch] {
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
    }
    run(Command::new("install").arg(program_path()).arg(copy.path())).succeeded();
    let mut command = Command::new(copy.path().join("nvmerail"));
    command.args(["demo", "--time", "100ms", "--keys", "8"]).env("TMPDIR", scratch.path()).current_dir("/");
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    let limit = Some(getrlimit(Resource::Memlock).maximum.unwrap_or(u64::MAX).min(8 << 20));
    let confine = move || {
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit })?;
        if without_io_uring { block_io_uring() } else { Ok(()) }
    };
    // SAFETY: `confine` only makes system calls: it takes no lock and allocates nothing.
    let said = String::from_utf8(run(unsafe { command.pre_exec(confine) }).succeeded().stdout).unwrap();
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0, "the demo left files behind");
    assert!(["transport  tcp", "\npages ", "\nverified"].iter().all(|word| said.contains(word)), "{said}");
    said
}

#[test]
fn with_little_lockable_memory_it_falls_back_to_plain_reads_and_says_so() {
    let said = demo("/var/tmp", false);
    assert!(said.contains("backend    uring (plain READ") && said.contains("memlock limit is"), "{said}");
}

#[test]
fn without_io_uring_and_on_tmpfs_it_falls_back_to_sync_and_says_so() {
    let said = demo("/dev/shm", true);
    assert!(said.contains("fell back to the sync backend") && said.contains("on tmpfs"), "{said}");
}
