//! A node that no one watches: what it tells systemd, and what it logs.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;
use std::time::Duration;

use common::fixture::{Site, edit_config, scaffold};
use common::program::{Running, Server, nvmerail, run, wait_for};
use common::scrape::get;
use nvmerail::client::{Client, Options};
use nvmerail::config::Token;
use rustix::process::Signal;
use serde_json::Value;

use crate::repair::flip_bit;

fn prepend(site: &Site, settings: &str) {
    edit_config(site.folder.path(), |text| format!("{settings}\n{text}"));
}

fn serve(site: &Site) -> Command {
    nvmerail(site.folder.path(), &["serve", "--json", "-c", "node.toml"])
}

#[test]
#[ignore = "it needs strace, and the right to trace a sibling, so scripts/test runs it"]
fn systemd_hears_of_readiness_and_gets_no_sign_of_life_while_one_worker_is_stuck() {
    let site = Site::new(&scaffold());
    prepend(&site, "metrics = '127.0.0.1:0'");
    let path = site.folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    let next_within = |seconds| {
        let mut bytes = [0; 256];
        systemd.set_read_timeout(Some(Duration::from_secs(seconds))).unwrap();
        systemd.recv(&mut bytes).ok().map(|len| String::from_utf8_lossy(&bytes[..len]).into_owned())
    };
    let server = Server::of(
        site.folder.path(),
        serve(&site).env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "2000000"),
    );
    let heard = [(); 3].map(|()| next_within(60).unwrap());
    assert_eq!(heard, ["STATUS=Recovering the drives", "READY=1\nSTATUS=Serving", "WATCHDOG=1"]);

    // It stops that one thread, at its next sleep.
    let thread = server.status.workers().last().unwrap().thread_id.to_string();
    let stall = ["-o", "/dev/null", "-e", "inject=ppoll:delay_enter=600s", "-p", &thread];
    let (tracer, address) =
        (Running::spawn(Command::new("strace").args(stall)), server.status.metrics.unwrap());
    wait_for("bad health", || (get(address, "/health").0 == 503).then_some(()));
    assert_eq!(get(address, "/ready").0, 503);
    let queued = std::iter::from_fn(|| next_within(2)).take(100).count();
    assert!(queued < 100, "the watchdog was fed all along");
    drop(tracer);
    assert_eq!((next_within(60).unwrap(), get(address, "/health").0), ("WATCHDOG=1".to_owned(), 200));

    server.process.signal(Signal::TERM);
    wait_for("the farewell", || next_within(60).unwrap().starts_with("STOPPING=1").then_some(()));
    server.process.finish().succeeded();
}

#[test]
fn the_log_is_one_line_an_event_holds_no_token_and_is_not_flooded() {
    const SECRET: &str = "the-very-secret";
    for format in ["text", "json"] {
        let site = Site::new(&scaffold().drives(1));
        fs::write(site.folder.path().join("token"), SECRET).unwrap();
        prepend(&site, "token_file = 'token'");
        let server = Server::of(
            site.folder.path(),
            serve(&site).args(["--log-format", format, "--log-level", "debug"]),
        );
        let (mut client, key) = (server.client(Options::new()), "x\"}\n2026-01-01T00:00:00Z ERROR forged");
        client.put(key, b"a needle to find").unwrap();
        flip_bit(&site, 0, b"a needle to find");
        client.get(key).unwrap_err();
        for _ in 0..500 {
            Client::connect_with(&server.url(), Options::new().token(Token::new("wrong-secret")))
                .unwrap_err();
        }
        server.process.signal(Signal::TERM);
        let log = server.process.finish().succeeded().stderr;

        assert!(!log.contains("-secret") && !log.contains("\n2026-01-01") && !log.contains('\x1b'), "{log}");
        let refusals = log.lines().filter(|line| line.contains("did not prove the token")).count();
        assert!(refusals < 250 && log.contains("suppressed"), "{refusals} lines: {log}");
        if format == "json" {
            let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
            let damage = lines.iter().find(|line| line["level"] == "error").unwrap();
            assert!(
                damage["key"] == key.replace('\n', "\\x0a") && damage["drive"] == "drive-0.img",
                "{damage}"
            );
            let left_out: u64 = lines.iter().filter_map(|line| line["suppressed"].as_u64()).sum();
            let written =
                lines.iter().filter(|line| line["message"].as_str().unwrap().starts_with("turned")).count();
            assert_eq!(left_out + written as u64, 500);
        }
    }
}

#[test]
fn a_failure_is_a_line_of_the_json_log_too() {
    let folder = tempfile::tempdir().unwrap();
    let ended =
        run(nvmerail(folder.path(), &["serve", "-c", "none.toml"]).env("NVMERAIL_LOG_FORMAT", "JSON"))
            .failed(2, &["none.toml"]);
    assert_eq!(serde_json::from_str::<Value>(&ended.stderr).unwrap()["level"], "error");
}
