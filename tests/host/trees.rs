//! `put -r` and `get -r`, and what a failed `get` leaves behind.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use common::fixture::{EDGE_SIZES, MIB, Site, random_bytes, scaffold};
use common::program::{Ended, program_path, run};
use nvmerail::client::Client;
use nvmerail::node::Node;

use crate::repair::flip_bit;

/// Runs a script in the site's folder, where `$0` is the program.
pub fn shell(site: &Site, node: &Node, script: &str) -> Ended {
    let mut command = Command::new("bash");
    command.args(["-ec", script, program_path()]).current_dir(site.folder.path());
    command.env("XDG_STATE_HOME", site.folder.path().join("state"));
    run(command.env("NVMERAIL_SERVER", node.addresses()[0].to_string()).env("NVMERAIL_TOKEN_FILE", ""))
}

fn contents(client: &mut Client) -> BTreeMap<Vec<u8>, Vec<u8>> {
    let keys: Vec<_> = client.list("").map(|entry| entry.unwrap().key).collect();
    keys.into_iter().map(|key| (key.clone(), client.get(key).unwrap().unwrap().bytes)).collect()
}

#[test]
fn every_kind_of_key_survives_a_backup_and_a_restore_and_none_leaves_the_folder() {
    let (site, other) = (Site::new(&scaffold().shards(2)), Site::new(&scaffold()));
    let ((node, mut client), (other_node, mut restored)) = (site.start(), other.start());
    let outside = site.folder.path().join("absolute").to_str().unwrap().to_owned();
    let odd = [
        ".", "..", "../up", "../../up", &outside, "/", "a", "a/", "a/b", "a//b", "a/b/c", "%=a", "%-a/b",
        "%41", "-r",
    ];
    let long = ["x", "/", "\0", "%", "é", "../"].map(|piece| piece.repeat(1024 / piece.len()));
    let words = odd.into_iter().chain(long.iter().map(String::as_str)).map(Vec::from);
    for (index, key) in words.chain((0..=u8::MAX).map(|byte| vec![b'k', byte])).enumerate() {
        client
            .put(key, &random_bytes(index as u64, EDGE_SIZES.get(index).copied().unwrap_or(index)))
            .unwrap();
    }
    let stored = contents(&mut client);
    let report =
        shell(&site, &node, "$0 get -r '' in/backup >/dev/null; $0 get -r '' in/backup --json").succeeded();
    assert!(report.json()["copied"] == stored.len() && report.stderr.is_empty());
    let found = shell(&site, &node, "ls -A in; ls -A | grep -c -e up -e absolute || true").succeeded();
    assert_eq!(found.stdout, b"backup\n0\n");
    shell(&site, &other_node, "$0 put -r in/backup ''").succeeded();
    assert!(contents(&mut restored) == stored);
}

#[test]
fn a_tree_keeps_its_names_and_a_prefix_that_is_a_word_is_a_folder() {
    let site = Site::new(&scaffold());
    let (node, _) = site.start();
    let script =
        "mkdir -p in/a/b; echo 1 >in/a/b/100%.txt; : >'in/x y'; echo 2 >in/.hidden; ln -s .hidden in/link
        { $0 put -r in tree; $0 put -r in/a tree2:; $0 get -r tree out; $0 get -r tree2: out2; } >/dev/null
        diff -r in out; diff -r in/a out2; $0 ls; echo 3 >in/new; $0 put -r in tree --if-absent";
    let said = String::from_utf8(shell(&site, &node, script).succeeded().stdout).unwrap();
    let keys = "tree/.hidden\ntree/a/b/100%.txt\ntree/link\ntree/x y\ntree2:b/100%.txt\n";
    assert_eq!(said, format!("{keys}copied 1 value under \"tree/\", 2 B in all; 4 skipped\n"));
    shell(&site, &node, "$0 get -r tre none")
        .failed(3, &["no key starts with \"tre/\"", "--literal would take 6 keys"]);
    let reports = ["tree", "tree --literal"]
        .map(|how| shell(&site, &node, &format!("$0 get --json -r {how} more")).succeeded().json());
    assert_eq!(reports.map(|report| [report["copied"].clone(), report["outside"].clone()]), [[5, 1], [6, 0]]);
    shell(&site, &node, "$0 put -r tree in").failed(1, &["give DIR first"]);
    shell(&site, &node, "$0 put -r in").failed(2, &["PREFIX"]);
    shell(&site, &node, "echo 4 >in/%=new; $0 put -r in again")
        .failed(1, &["nothing was stored", "both stand for"]);
}

#[test]
fn what_cannot_be_copied_is_named_and_leaves_no_file_and_the_rest_is_copied() {
    let site = Site::new(&scaffold().drives(1));
    let ((node, mut client), here) = (site.start(), site.folder.path());
    for key in ["damaged", "door/inside", "good", "window"] {
        client.put(key, format!("the value of {key}").as_bytes()).unwrap();
    }
    flip_bit(&site, 0, b"the value of damaged");
    ["out", "elsewhere"].iter().for_each(|folder| fs::create_dir(here.join(folder)).unwrap());
    symlink("../elsewhere", here.join("out/door"))
        .and_then(|()| symlink("../elsewhere/file", here.join("out/window")))
        .unwrap();
    let report = shell(&site, &node, "$0 get -r '' out --json").failed(1, &["lacks 2 values"]).json();
    assert!(
        report["copied"] == 2
            && report["failures"].to_string().contains("a link is where its folder would be"),
        "{report}"
    );
    assert_eq!(shell(&site, &node, "ls -A elsewhere; ls -A out").succeeded().stdout, b"door\ngood\nwindow\n");

    let report = shell(
        &site,
        &node,
        "mkfifo out/pipe; truncate -s 513M out/huge; $0 put -r out again --no-parts --json",
    )
    .failed(1, &["lacks 3"]);
    assert_eq!(report.json()["copied"], 2);
}

#[test]
fn a_backup_of_a_degraded_node_takes_what_the_other_drives_hold_and_fails() {
    let site = Site::new(&scaffold().drives(3).shards(2));
    let lost = {
        let (node, mut client) = site.start();
        (0..60).for_each(|key| _ = client.put(format!("key-{key}"), b"value").unwrap());
        node.status().shards[0].drives[1].keys
    };
    fs::remove_file(site.folder.path().join("drive-1.img")).unwrap();
    let (node, _) = site.start();
    let report = shell(&site, &node, "$0 get -r '' out --json")
        .failed(1, &["only the keys that could be listed", "drive-1.img"])
        .json();
    assert!(
        lost > 0 && report["copied"] == 60 - lost && report["gaps"].as_array().unwrap().len() == 1,
        "{report}"
    );
    shell(&site, &node, "$0 ls").failed(1, &["a listing needs every drive"]);
}

#[test]
fn a_get_that_cannot_write_all_of_a_value_leaves_the_old_file_or_none() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    client.put("key", &vec![1; MIB]).unwrap();
    let script = "mkdir out; cd out; echo old | tee plain one behind >/dev/null; ln one two; ln -s behind link; ln -s new dangling
        ulimit -Sf 64; for file in key plain one link dangling; do ! $0 get key $file || exit 9; done; ! $0 get -r '' . >/dev/null || exit 9
        ulimit -Sf unlimited; ls -A | xargs; cat plain one behind";
    assert_eq!(
        shell(&site, &node, script).succeeded().stdout,
        b"behind dangling link one plain two\nold\nold\nold\n"
    );
}

#[test]
#[ignore = "it needs strace, so scripts/test runs it"]
fn a_get_that_is_killed_or_cannot_reserve_space_leaves_nothing_that_a_restore_would_take() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    client.put("key", &vec![1; MIB]).unwrap();
    let meeting = |fault: &str, how: &str| {
        let script = format!("mkdir -p out; strace -o /dev/null -e inject={fault} $0 get {how} || echo $?");
        String::from_utf8(shell(&site, &node, &script).succeeded().stdout).unwrap()
    };
    for how in ["key out/key", "-r '' out"] {
        assert_eq!(meeting("linkat:signal=KILL:error=EIO", how), "137\n");
        assert_eq!(fs::read_dir(site.folder.path().join("out")).unwrap().count(), 0);
    }
    assert_eq!(meeting("renameat:signal=KILL:error=EIO", "-r '' out"), "137\n");
    shell(&site, &node, "$0 put -r out copy").failed(1, &["a get that was killed"]);
    assert_eq!(client.list("").count(), 1);

    shell(&site, &node, "echo old >one; ln one two").succeeded();
    for errno in ["EOPNOTSUPP", "EIO"] {
        assert_eq!(meeting(&format!("fallocate:error={errno}"), "key one"), "1\n");
    }
    assert_eq!(fs::read(site.folder.path().join("two")).unwrap(), b"old\n");
}

/// With 300 keys, and a copy in `out` whose files all hold `old`.
fn site_with_an_old_copy() -> (Site, Node) {
    let site = Site::new(&scaffold());
    let (node, _) = site.start();
    let script =
        "mkdir in out; for n in $(seq 300); do echo new >in/$n; echo old >out/$n; done; $0 put -r in ''";
    shell(&site, &node, script).succeeded();
    (site, node)
}

#[test]
#[ignore = "it needs strace, so scripts/test runs it"]
fn files_are_replaced_in_batches_and_each_only_after_a_sync_of_its_bytes() {
    let (site, node) = site_with_an_old_copy();
    let script = "ulimit -n 1024; strace -o calls -e write,fsync,fdatasync,syncfs,renameat $0 get -r '' out; diff -r in out";
    shell(&site, &node, script).succeeded();
    let (mut written, mut durable, mut renamed, mut syncs) = (0, 0, 0, Vec::new());
    for call in fs::read_to_string(site.folder.path().join("calls")).unwrap().lines() {
        written += usize::from(call.starts_with("write(") && call.contains("\"new\\n\""));
        renamed += usize::from(call.starts_with("renameat("));
        if call.split('(').next().unwrap().contains("sync") {
            durable = written;
            syncs.push((written, renamed));
        }
        assert!(renamed <= durable, "{call}");
    }
    assert_eq!(syncs, [(128, 0), (256, 128), (300, 256), (300, 300)]);
}

#[test]
#[ignore = "it needs strace, so scripts/test runs it"]
fn a_sync_that_fails_or_is_killed_replaces_no_file_and_a_full_disk_only_ends_the_batch() {
    let (site, node) = site_with_an_old_copy();
    let meeting = |fault: &str| {
        let script = format!(
            "strace -o /dev/null -e inject={fault} $0 get -r '' out >/dev/null || echo $?; ls -A out | wc -l; sort -u out/*"
        );
        String::from_utf8(shell(&site, &node, &script).succeeded().stdout).unwrap()
    };
    assert_eq!(meeting("syncfs:error=EIO"), "1\n300\nold\n");
    assert_eq!(meeting("syncfs:signal=KILL:error=EIO"), "137\n300\nold\n");
    assert_eq!(meeting("fchmod:error=ENOSPC:when=100"), "300\nnew\n");
}

#[test]
#[ignore = "it needs strace, so scripts/test runs it"]
fn a_file_system_without_extended_attributes_takes_an_expiring_value_only_when_told_so() {
    let (site, node) = site_with_an_old_copy();
    let get = "strace -o /dev/null -e inject=fsetxattr:error=EOPNOTSUPP $0 get -r '' out";
    shell(&site, &node, &format!("{get}; echo timed | $0 put 7 --ttl 1h")).succeeded();
    shell(&site, &node, get).failed(1, &["extended attributes", "--values-only"]);
    shell(&site, &node, &format!("grep new out/7; {get} --values-only; grep timed out/7")).succeeded();
}

#[test]
fn a_low_limit_on_open_files_only_makes_the_batches_smaller() {
    let (site, node) = site_with_an_old_copy();
    let report =
        shell(&site, &node, "ulimit -n 40; $0 get -r '' out --json; diff -r in out").succeeded().json();
    assert_eq!([&report["copied"], &report["bytes"]], [300, 1200]);
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    client.put("key", &vec![1; MIB]).unwrap();
    for command in [
        "get key",
        "get -r '' out",
        "ls",
        "stat key --json",
        "status",
        "status --watch 10ms",
        "completions zsh",
        "--help",
    ] {
        let closed = format!("exec 3> >(:); wait $!; $0 {command} >&3");
        assert_eq!(shell(&site, &node, &closed).succeeded().stderr, "", "{command}");
    }
}

#[test]
#[ignore = "it needs strace and script, so scripts/test runs it"]
fn a_terminal_gets_a_progress_bar() {
    let site = Site::holding(&scaffold(), "key", &vec![1; MIB]);
    let (node, _) = site.start();
    // The copy is held up for a moment, so that the bar is sure to be drawn.
    let on_a_terminal = "TERM=xterm script -qec \"strace -o /dev/null -e inject=renameat:delay_enter=1s $0 get -r '' out\" /dev/null";
    let shown = String::from_utf8(shell(&site, &node, on_a_terminal).succeeded().stdout).unwrap();
    assert!(shown.contains("copying 1 value, 1 MiB") && shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn a_copy_that_was_cut_short_goes_on_and_repeats_only_what_has_changed_since() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    let counts = |script, status| {
        let report = shell(&site, &node, script).failed(status, &[]).json();
        ["copied", "resumed"].map(|field| report[field].as_u64().unwrap())
    };
    shell(&site, &node, "mkdir in; for f in a b c d; do echo 1 >in/$f; done; mkfifo in/pipe").succeeded();
    assert_eq!(counts("$0 put -r in t --json", 1), [4, 0]);
    client.put("t/b", b"3\n").unwrap();
    assert_eq!(counts("rm in/pipe; echo 2 >in/new; mv in/new in/a; $0 put -r in t --json", 0), [2, 2]);

    assert_eq!(counts("mkdir -p out/d; $0 get -r t out --json", 1), [3, 0]);
    client.put("t/b", b"1\n").unwrap();
    assert_eq!(counts("rmdir out/d; echo more >>out/a; $0 get -r t out --json", 0), [3, 1]);
    assert_eq!(shell(&site, &node, "diff -r in out; ls state/nvmerail").succeeded().stdout, b"");
}

#[test]
fn a_copy_that_goes_on_repeats_a_value_whose_ttl_has_changed() {
    let site = Site::new(&scaffold());
    let (node, mut client) = site.start();
    let script =
        "echo | $0 put a/saved --ttl 1h; for key in timed same blocked; do echo | $0 put a/$key; done
        mkdir -p out/blocked/in; $0 get -r a out || rm -r out/blocked
        $0 expire a/saved never; $0 expire a/timed 1h";
    shell(&site, &node, script).succeeded();
    assert_eq!(shell(&site, &node, "$0 get -r a out --json").succeeded().json()["resumed"], 1);
    shell(&site, &node, "$0 put -r out b").succeeded();
    let expires = |key| client.lifetime(key).unwrap().unwrap().expires_at().is_some();
    assert_eq!(["b/saved", "b/timed", "b/same"].map(expires), [false, true, false]);
}

#[test]
fn rm_takes_several_keys_or_a_prefix_and_every_key_only_when_told_so() {
    let site = Site::new(&scaffold().shards(2));
    let (node, mut client) = site.start();
    let keys =
        (0..300).map(|number| format!("run/{number}")).chain(["a", "b", "c", "runner"].map(String::from));
    keys.for_each(|key| _ = client.put(key, b"12").unwrap());
    let left = |client: &mut Client| {
        Vec::from_iter(contents(client).into_keys().map(|key| String::from_utf8(key).unwrap()))
    };
    shell(&site, &node, "$0 rm -r ''").failed(2, &["--all"]);
    shell(&site, &node, "$0 rm -r walk").failed(3, &["no key starts with \"walk/\""]);
    shell(&site, &node, "$0 rm a absent b").failed(3, &["no such key \"absent\""]);
    let report = shell(&site, &node, "$0 rm -r run --json").succeeded().json();
    assert_eq!(["removed", "bytes", "outside"].map(|field| report[field].as_u64().unwrap()), [300, 600, 1]);
    assert_eq!(left(&mut client), ["c", "runner"]);
    shell(&site, &node, "$0 rm --all").succeeded();
    assert!(left(&mut client).is_empty());
}
