//! A node whose standard error and output nobody reads.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Child;

use common::fixture::{Site, assert_holds, scaffold};
use common::program::{nvmerail, run, wait_for};
use common::scrape::{get, values};
use nvmerail::client::{Client, Options};
use nvmerail::config::Token;
use rustix::process::{Pid, Signal, kill_process};

/// The next write to it blocks.
fn full_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(b"\n").is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    (reader, writer)
}

struct Unheard {
    site: Site,
    child: Child,
    url: String,
    metrics: SocketAddr,
    _output: PipeReader,
}

impl Unheard {
    /// The node cannot say which ports it got, so each test has an address of loopback to itself.
    fn start(host: &str, log: PipeWriter) -> Self {
        let [native, metrics] =
            [(); 2].map(|()| TcpListener::bind((host, 0)).unwrap()).map(|free| free.local_addr().unwrap());
        let url = format!("tcp://{native}");
        let mut site = Site::new(&scaffold().listen([url.parse().unwrap()]));
        std::fs::write(site.folder.path().join("token"), "right").unwrap();
        site.edit(|text| format!("token_file = 'token'\nmetrics = '{metrics}'\n{text}"));
        let (_output, output) = full_pipe();
        let mut serve =
            nvmerail(site.folder.path(), &["serve", "--json", "--log-level=debug", "-c", "node.toml"]);
        let child = serve.stdout(output).stderr(log).spawn().unwrap();
        let node = Self { site, child, url, metrics, _output };
        wait_for("the node", || node.connect("right"));
        wait_for("its metrics", || TcpStream::connect(metrics).ok());
        node
    }

    fn connect(&self, token: &str) -> Option<Client> {
        Client::connect_with(&self.url, Options::new().token(Token::new(token))).ok()
    }

    /// Has the workers log until the queue overflows.
    fn flood(&self, client: &mut Client) {
        wait_for("a dropped line", || {
            (0..100).for_each(|_| _ = (self.connect("wrong"), self.connect("right").unwrap()));
            (client.status().unwrap().dropped_log_lines > 0).then_some(())
        });
    }

    fn stop(mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        assert_eq!(wait_for("the node to end", || self.child.try_wait().unwrap()).code(), Some(0));
    }
}

impl Drop for Unheard {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn it_serves_counts_the_lines_that_it_drops_and_ends_on_sigterm() {
    let (_log, writer) = full_pipe();
    let node = Unheard::start("127.0.5.1", writer);
    let mut client = node.connect("right").unwrap();
    client.put("key", b"value").unwrap();
    node.flood(&mut client);
    assert_holds(&mut client, "key", b"value");
    assert!(values(&get(node.metrics, "/metrics").1, "nvmerail_log_dropped_lines_total")[0] > 0.0);
    let status = ["status", "-s", &node.url, "--token-file", "token"];
    let shown = run(&mut nvmerail(node.site.folder.path(), &status)).succeeded().stdout;
    assert!(String::from_utf8(shown).unwrap().contains("dropped; check what reads"));
    node.stop();
}

#[test]
fn a_reader_that_comes_back_gets_the_queued_lines_and_the_number_of_the_rest() {
    let (log, writer) = full_pipe();
    let node = Unheard::start("127.0.5.2", writer);
    node.flood(&mut node.connect("right").unwrap());
    let reading = std::thread::spawn(|| BufReader::new(log).lines().map(Result::unwrap).collect::<Vec<_>>());
    node.stop();
    let lines = reading.join().unwrap();
    for expected in ["ready after", "did not take dropped="] {
        assert!(lines.iter().any(|line| line.contains(expected)), "no {expected:?}");
    }
}

#[test]
fn lines_for_a_reader_that_has_gone_are_counted_too() {
    let node = Unheard::start("127.0.5.3", std::io::pipe().unwrap().1);
    let mut client = node.connect("right").unwrap();
    // A child that another test has forked holds the reader until its exec, so the first lines may get through.
    wait_for("a dropped line", || {
        node.connect("right").unwrap();
        (client.status().unwrap().dropped_log_lines > 0).then_some(())
    });
    node.stop();
}
