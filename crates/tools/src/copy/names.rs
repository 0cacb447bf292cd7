//! From keys to paths and back.
//!
//! A key's slashes make folders, and a part that is fit to be a name stays as it is. Any other part
//! gets a mark, and has its percent signs and control bytes written as `%XX`:
//!
//! ```text
//! %=TEXT   a file
//! %-TEXT   a folder that stands for TEXT and a slash
//! %+TEXT   a folder that stands for TEXT alone, where a part is too long for one name
//! ```
//! So no name is empty, `.` or `..`, none has a slash, and no two keys share a path.

const FILE: &[u8] = b"%=";
const FOLDER: &[u8] = b"%-";
const CONTINUED: &[u8] = b"%+";
const LONGEST_NAME: usize = 255;

/// The folders and then the file of a key. `is_also_a_folder` says that another key goes on from it with a slash.
pub fn path_of(key: &[u8], is_also_a_folder: bool) -> Vec<Vec<u8>> {
    let (mut names, mut parts) = (Vec::new(), key.split(|&byte| byte == b'/').peekable());
    while let Some(part) = parts.next() {
        let is_file = parts.peek().is_none();
        if is_fit(part) && !(is_file && is_also_a_folder) {
            names.push(part.to_vec());
            continue;
        }
        let mut text = Vec::new();
        for &byte in part {
            let code = if needs_a_code(byte) { format!("%{byte:02X}").into_bytes() } else { vec![byte] };
            if CONTINUED.len() + text.len() + code.len() > LONGEST_NAME {
                names.push([CONTINUED, &std::mem::take(&mut text)].concat());
            }
            text.extend(code);
        }
        names.push([if is_file { FILE } else { FOLDER }, &text].concat());
    }
    names
}

/// A path that [`path_of`] gives for no key is taken as it is.
pub fn key_of(names: &[&[u8]]) -> Vec<u8> {
    let mut key = Vec::new();
    for name in names {
        key.extend(if has_a_mark(name) { decode(&name[FILE.len()..]) } else { name.to_vec() });
        key.extend((!name.starts_with(CONTINUED)).then_some(b'/'));
    }
    key.pop();
    let is_ours = [false, true].into_iter().any(|is_also_a_folder| path_of(&key, is_also_a_folder) == names);
    if is_ours { key } else { names.join(&b'/') }
}

fn has_a_mark(name: &[u8]) -> bool {
    [FILE, FOLDER, CONTINUED].iter().any(|mark| name.starts_with(mark))
}

fn is_fit(part: &[u8]) -> bool {
    !matches!(part, b"" | b"." | b"..")
        && part.len() <= LONGEST_NAME
        && !part.contains(&0)
        && !has_a_mark(part)
}

fn needs_a_code(byte: u8) -> bool {
    byte == b'%' || byte.is_ascii_control()
}

fn decode(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = text {
        let digits = rest.get(..2).filter(|_| *first == b'%');
        let coded = digits.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
        bytes.push(coded.unwrap_or(*first));
        text = &rest[if coded.is_some() { 2 } else { 0 }..];
    }
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use nvmerail_sys::host::pending_file::PENDING_MARK;

    fn shown(key: &str, is_also_a_folder: bool) -> String {
        String::from_utf8(path_of(key.as_bytes(), is_also_a_folder).join(&b'/')).unwrap()
    }

    #[test]
    fn the_paths_are_those_that_the_manual_gives() {
        for (key, path) in [
            ("a/100% b.txt", "a/100% b.txt"),
            ("../x", "%-../x"),
            ("/etc//", "%-/etc/%-/%="),
            ("a\0b", "%=a%00b"),
            ("%=x", "%=%25=x"),
        ] {
            assert_eq!(shown(key, false), path);
        }
        assert_eq!(shown("a", true), "%=a");
        assert!(
            [PENDING_MARK, &PENDING_MARK[FILE.len()..]]
                .iter()
                .all(|key| !shown(key, true).starts_with(PENDING_MARK))
        );
        assert_eq!(shown(&"x".repeat(256), false), format!("%+{}/%=xxx", "x".repeat(253)));
        assert_eq!(key_of(&[b"%-plain", b"%=%zz"]), b"%-plain/%=%zz");
    }

    proptest! {
        #[test]
        fn every_key_comes_back_from_a_path_that_stays_inside(
            pieces in prop::collection::vec((prop::sample::select(&b"/.%=-+\0\n\xffa25"[..]), 0..100_usize), 0..24),
            is_also_a_folder: bool,
        ) {
            let run = |&(byte, len): &(u8, usize)| vec![byte; if len < 90 { 1 + len / 75 } else { 3 * len }];
            let key: Vec<_> = pieces.iter().flat_map(run).collect();
            let names = path_of(&key, is_also_a_folder);
            for name in &names {
                prop_assert!(!matches!(&name[..], b"" | b"." | b"..") && name.len() <= LONGEST_NAME);
                prop_assert!(!name.contains(&b'/') && !name.contains(&0));
            }
            prop_assert_eq!(key_of(&names.iter().map(Vec::as_slice).collect::<Vec<_>>()), key);
        }
    }
}
