//! Advice for an error of the operating system. It follows from the error's number, never from the call alone.

use std::fs::File;
use std::io;

use rustix::process::{Resource, getrlimit};

/// Stands for the number of an error that this program made itself.
pub const OWN: i32 = 0;
/// The path does not lead to the right kind of file.
pub const BAD_PATH: &[i32] =
    &[libc::ENOENT, libc::ENOTDIR, libc::EISDIR, libc::EEXIST, libc::ELOOP, libc::ENAMETOOLONG];
pub const DENIED: &[i32] = &[libc::EACCES, libc::EPERM];
pub const NO_ROOM: &[i32] = &[libc::ENOSPC, libc::EDQUOT];

/// Advice that holds only for certain error numbers.
pub type Case<'a> = (&'a [i32], &'a str);

pub fn number(error: &io::Error) -> i32 {
    // Where a library adds a path to an error, the number survives only in the text.
    let from_text = || error.to_string().rsplit_once("(os error ")?.1.split_once(')')?.0.parse().ok();
    error.raw_os_error().or_else(from_text).unwrap_or(OWN)
}

/// `(cause); advice`. Where neither a case nor the error itself says what to do, it gives the cause alone.
pub fn explain(cause: &io::Error, cases: &[Case<'_>]) -> String {
    format!("({cause}){}", advice(cause, cases))
}

/// `; advice`, or nothing.
pub fn advice(cause: &io::Error, cases: &[Case<'_>]) -> String {
    let number = number(cause);
    let particular =
        cases.iter().find(|(numbers, _)| numbers.contains(&number)).map(|(_, fix)| (*fix).to_owned());
    particular.or_else(|| general(number)).map_or_else(String::new, |fix| format!("; {fix}"))
}

/// For a file to be read. `fix` says how to name the right one.
pub fn reading(cause: &io::Error, fix: &str) -> String {
    explain(cause, &[(BAD_PATH, fix), (&[OWN], fix)])
}

/// For a file to be written. `fix` says how to name another place.
pub fn writing(cause: &io::Error, fix: &str) -> String {
    explain(cause, &[(BAD_PATH, fix), (DENIED, fix), (&[OWN, libc::EROFS], fix)])
}

pub fn spawning(cause: &io::Error) -> String {
    let fix = "raise the limit on processes (`ulimit -u`, TasksMax), or free some memory";
    explain(cause, &[(&[libc::EAGAIN], fix)])
}

/// What an error means whichever call gave it.
fn general(number: i32) -> Option<String> {
    let fix = match number {
        libc::EMFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            return Some(format!(
                "raise the limit on open files (`ulimit -n`, LimitNOFILE), which is {limit}"
            ));
        }
        libc::ENFILE => "the whole machine is out of open files, so raise fs.file-max",
        libc::ENOMEM | libc::ENOBUFS => "free some memory, or raise this process's limit on it",
        libc::ENOSPC => "free some room on the file system",
        libc::EDQUOT => "raise this user's disk quota",
        libc::EFBIG => "raise the limit on file sizes (`ulimit -f`), or use a file system with larger files",
        libc::EROFS => "make the file system or the device writable",
        libc::EIO => "check the drive and the kernel's log",
        libc::EACCES | libc::EPERM => "check this user's permissions",
        libc::ENOSYS => "use a kernel, and a seccomp profile, that have this system call",
        _ => return None,
    };
    Some(fix.to_owned())
}

pub fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(number(error), libc::EMFILE | libc::ENFILE)
}

/// Without a descriptor to spare, sysfs looks empty and C libraries report a missing device. This tells the two apart.
pub fn check_descriptors() -> io::Result<()> {
    // Reading a folder's files takes two at once.
    let opened = File::open("/").and_then(|first| first.try_clone());
    opened.err().filter(is_out_of_descriptors).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_s_own_advice_is_given_only_for_the_errors_that_it_cures() {
        let said = |number| writing(&io::Error::from_raw_os_error(number), "name another folder");
        assert!(
            [libc::ENOENT, libc::EACCES]
                .iter()
                .all(|&number| said(number).ends_with("; name another folder"))
        );
        for (number, fix) in [
            (libc::EMFILE, "ulimit -n"),
            (libc::ENFILE, "fs.file-max"),
            (libc::ENOMEM, "free some memory"),
            (libc::ENOSPC, "free some room"),
        ] {
            assert!(said(number).contains(fix) && !said(number).contains("folder"), "{}", said(number));
        }
        assert_eq!(said(libc::EBUSY), format!("({})", io::Error::from_raw_os_error(libc::EBUSY)));
    }

    #[test]
    fn an_error_keeps_its_number_when_a_library_adds_a_path() {
        let folder = tempfile::tempdir().unwrap();
        let error = tempfile::tempdir_in(folder.path().join("absent")).unwrap_err();
        assert_eq!((number(&error), number(&io::Error::other("ours"))), (libc::ENOENT, OWN));
    }
}
