//! Each mistake gets its cause, its fix and its exit status, and loses nothing.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{FileExt, MetadataExt};

use common::fixture::{Site, assert_holds, scaffold};
use common::program::{Ended, nvmerail, run};

/// A stopped node that holds one value.
fn site_with_a_value() -> Site {
    Site::holding(&scaffold(), "precious", b"data")
}

fn assert_intact(site: &Site) {
    assert_holds(&mut site.start().1, "precious", b"data");
}

/// Runs a command on a copy of the site's config in which `old` has become `new`.
fn run_edited(site: &Site, command: &str, old: &str, new: &str) -> Ended {
    let text = fs::read_to_string(site.folder.path().join("node.toml")).unwrap();
    assert!(text.contains(old));
    fs::write(site.folder.path().join("edited.toml"), text.replace(old, new)).unwrap();
    let ended = run(&mut nvmerail(site.folder.path(), &[command, "-c", "edited.toml", "--json"]));
    assert!(ended.json()["error"]["message"].is_string());
    ended
}

#[test]
fn a_bad_config_names_the_line_or_the_setting() {
    let site = site_with_a_value();
    for (old, new, words) in [
        ("workers", "wrokers", &["edited.toml, line 12", "`workers`"][..]),
        ("\"16MiB\"", "\"plenty\"", &["line 8", "not a size"]),
        ("tcp://127.0.0.1", "tcp://192.0.2.9", &["token_file"]),
        ("workers = 2", "cpus = [4000]", &["CPU 4000"]),
        ("# token_file", "token_file", &["token file", "cannot be read"]),
    ] {
        run_edited(&site, "serve", old, new).failed(2, words);
    }
    run(&mut nvmerail(site.folder.path(), &["serve", "-c", "absent.toml"])).failed(2, &["absent.toml"]);
    run(&mut nvmerail(site.folder.path(), &["serve", "-c", "drive-0.img"])).failed(2, &["drive-0.img"]);
    assert_intact(&site);
}

#[test]
fn a_flag_that_can_be_read_in_two_ways_is_refused_with_both() {
    let folder = tempfile::tempdir().unwrap();
    for (words, said) in [
        ("init node --size 1Gb", &["\"1 GB\" for bytes", "\"1 Gbit\" for bits"][..]),
        ("init node --max-keys 250.000", &["250000 or 250"]),
        ("bench --local -c absent.toml --depth 1,024", &["a comma separates"]),
        ("bench --local -c absent.toml --size 4,096", &["a comma separates"]),
        ("bench --local -c absent.toml --rate 1Gb/s", &["operations a second"]),
    ] {
        run(&mut nvmerail(folder.path(), &words.split(' ').collect::<Vec<_>>())).failed(2, said);
    }
}

#[test]
fn an_explicit_setting_that_cannot_be_had_fails_instead_of_falling_back() {
    let site = site_with_a_value();
    run_edited(&site, "serve", "backend = \"auto\"", "backend = \"spdk\"").failed(1, &["is a path", "pci:"]);
    run_edited(&site, "serve", "[memory]", "[uring]\niopoll = true\n[memory]").failed(1, &["poll_queues"]);
    let terabyte = "pages = \"2m\"\nper_worker = \"1TiB\"";
    run_edited(&site, "serve", "pages = \"auto\"\nper_worker = \"16MiB\"", terabyte)
        .failed(1, &["nr_hugepages"]);
    assert_intact(&site);
}

#[test]
fn format_needs_every_drive_and_serve_needs_one() {
    let site = site_with_a_value();
    run_edited(&site, "format", "drive-1.img", "gone.img").failed(1, &["gone.img", "not found"]);
    run_edited(&site, "serve", "drive-", "gone-").failed(1, &["gone-0.img", "gone-1.img", "not found"]);
    assert_intact(&site);
}

#[test]
fn a_foreign_copied_or_newer_drive_is_refused_by_name() {
    let (site, other) = (site_with_a_value(), Site::new(&scaffold()));
    let here = site.folder.path();
    fs::copy(other.folder.path().join("drive-1.img"), here.join("foreign.img")).unwrap();
    fs::copy(here.join("drive-0.img"), here.join("copy.img")).unwrap();
    let mut newer = fs::read(here.join("drive-1.img")).unwrap();
    newer[8] = 99;
    let crc = crc_fast::crc32_iscsi(&newer[8..4096]);
    newer[4..8].copy_from_slice(&crc.to_le_bytes());
    fs::write(here.join("newer.img"), newer).unwrap();
    for (drives, words) in [
        ("foreign.img", ["foreign.img and drive drive-0.img", "another node"]),
        ("copy.img", ["copy.img", "is a copy of"]),
        ("newer.img", ["newer.img has disk format 99", "upgrade"]),
    ] {
        run_edited(&site, "serve", "drive-1.img", drives).failed(1, &words);
    }
    assert_intact(&site);
}

#[test]
fn a_busy_port_is_named() {
    let (site, squatter) = (site_with_a_value(), TcpListener::bind("127.0.0.1:0").unwrap());
    let taken = squatter.local_addr().unwrap().to_string();
    run_edited(&site, "serve", "127.0.0.1:0", &taken).failed(1, &[&taken, "choose another"]);
    assert_intact(&site);
}

#[test]
fn a_running_node_s_drives_are_locked() {
    let site = site_with_a_value();
    let (_node, mut client) = site.start();
    let format = ["format", "-c", "node.toml", "--destroy", "drive-0.img", "--destroy", "drive-1.img"];
    for arguments in [&format[..], &["serve", "-c", "node.toml"]] {
        run(&mut nvmerail(site.folder.path(), arguments)).failed(1, &["drive-0.img", "in use"]);
    }
    assert_holds(&mut client, "precious", b"data");
}

#[test]
fn a_key_or_value_over_the_limit_or_the_free_space_changes_nothing() {
    let site = site_with_a_value();
    let (node, mut client) = site.start();
    let (here, url) = (site.folder.path(), node.addresses()[0].to_string());
    let put = |key: &str, size: u64| {
        File::create(here.join("value")).unwrap().set_len(size).unwrap();
        run(&mut nvmerail(here, &["put", key, "value", "--no-parts", "--server", &url]))
    };
    put(&"k".repeat(1025), 1).failed(2, &["1024 bytes", "1025"]);
    put("", 1).failed(2, &["1 to 1024"]);
    put("precious", (512 << 20) + 1).failed(2, &["512 MiB", "split"]);
    put("precious", 40 << 20).failed(1, &[".img is full", "delete"]);
    assert_holds(&mut client, "precious", b"data");
}

#[test]
fn format_erases_only_drives_that_are_all_named() {
    let site = site_with_a_value();
    let format = |destroy: &[&str]| {
        let mut command = nvmerail(site.folder.path(), &["format", "-c", "node.toml"]);
        run(command.args(destroy.iter().flat_map(|drive| ["--destroy", drive])))
    };
    format(&[]).failed(1, &["drive-0.img holds an nvmerail store", "--destroy"]);
    format(&["drive-0.img"]).failed(1, &["drive-1.img holds"]);
    format(&["drive-0.img", "drive-1.img", "typo.img"]).failed(2, &["typo.img"]);
    assert_intact(&site);
    format(&["drive-0.img", "drive-1.img"]).succeeded();
    assert_eq!(site.start().1.list("").count(), 0);
}

#[test]
fn format_refuses_one_foreign_byte_anywhere() {
    let site = Site::new(&scaffold().drives(1));
    let file = File::create(site.folder.path().join("used.img")).unwrap();
    file.set_len(9 << 30).and_then(|()| file.write_all_at(b"x", 2_148_600_001)).unwrap();
    run_edited(&site, "format", "drive-0.img", "used.img").failed(1, &["used.img holds data"]);
    assert!(file.metadata().unwrap().blocks() < 100, "something was written");
}

#[test]
fn init_overwrites_nothing() {
    let site = site_with_a_value();
    let init = || run(&mut nvmerail(site.folder.path(), &["init", ".", "--size", "16MiB"]));
    init().failed(1, &["node.toml", "exists"]);
    fs::remove_file(site.folder.path().join("node.toml")).unwrap();
    init().failed(1, &["drive-0.img", "exists"]);
    assert_intact(&site);
}
