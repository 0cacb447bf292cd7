//! The log on standard error: one line for each event, as text or JSON, and no floods.
//!
//! A thread of its own writes it. Only a command's main thread waits for that, so that its lines keep
//! their order with its output, and a node's does not.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::HashMap;
use std::fmt::{self, Write as _};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock, OnceLock};
use std::thread::ThreadId;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tracing::callsite::Identifier;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::log_queue::{self, Queue};
use nvmerail_proto::text::{count, one_line};

/// Each place in the code may warn this often at once, which is once for each drive of a shard.
const BURST: u32 = 64;
/// After that, it may again once in this time.
const REFILL: Duration = Duration::from_secs(1);
const SUMMARY_DELAY: Duration = Duration::from_secs(10);
/// How long a process that must end waits for a reader of its last lines.
pub const LAST_WAIT: Duration = Duration::from_secs(2);

/// Once it is set, no thread waits for its lines to be written.
pub static IS_HURRIED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static QUEUE: LazyLock<Queue> = LazyLock::new(Queue::default);
/// Set once the queue has its thread.
static MAIN_THREAD: OnceLock<ThreadId> = OnceLock::new();
static FORMAT: OnceLock<Format> = OnceLock::new();
static SITES: LazyLock<Mutex<HashMap<Identifier, Site>>> = LazyLock::new(Mutex::default);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Threshold {
    Error,
    Warn,
    Info,
    Debug,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Args {
    /// How to write the log, which goes to standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "NVMERAIL_LOG_FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    log_format: Format,
    /// The least that is logged
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        env = "NVMERAIL_LOG_LEVEL",
        default_value = "info",
        ignore_case = true
    )]
    log_level: Threshold,
}

pub fn start(args: &Args) {
    FORMAT.get_or_init(|| args.log_format);
    let threshold = match args.log_level {
        Threshold::Error => LevelFilter::ERROR,
        Threshold::Warn => LevelFilter::WARN,
        Threshold::Info => LevelFilter::INFO,
        Threshold::Debug => LevelFilter::DEBUG,
    };
    tracing_subscriber::registry().with(threshold).with(Log).init();
    let report = |lines| {
        let message = format!("dropped {} of the log that standard error did not take", count(lines, "line"));
        Line { level: Level::WARN, message, fields: Map::from_iter([("dropped".to_owned(), json!(lines))]) }
            .text()
    };
    // A process that cannot start a thread has no workers to hold up, and writes its lines itself.
    if std::thread::Builder::new().name("log".to_owned()).spawn(move || QUEUE.drain(report)).is_ok() {
        MAIN_THREAD.get_or_init(|| std::thread::current().id());
    }
    std::panic::set_hook(Box::new(log_panic));
}

/// Waits until the log is written, but in a node or after a signal for at most `limit`.
pub fn flush(limit: Duration) {
    QUEUE.flush(&IS_HURRIED, limit);
}

fn send(text: String) {
    let Some(&main) = MAIN_THREAD.get() else {
        log_queue::write(&text);
        return;
    };
    QUEUE.push(text);
    if std::thread::current().id() == main {
        flush(Duration::ZERO);
    }
}

/// The usual hook would block on standard error, and so keep the thread from stopping the node.
fn log_panic(panic: &std::panic::PanicHookInfo<'_>) {
    let (thread, trace) = (std::thread::current(), Backtrace::capture());
    let message = format!("thread {} {panic}", thread.name().unwrap_or("with no name")).replace('\n', " ");
    let trace = (trace.status() == BacktraceStatus::Captured)
        .then(|| ("backtrace".to_owned(), json!(trace.to_string())));
    Line { level: Level::ERROR, message, fields: Map::from_iter(trace) }.write();
    // The process may abort next.
    QUEUE.flush(&AtomicBool::new(true), LAST_WAIT);
}

/// Says why the command failed.
pub fn report_failure(message: &str) {
    if FORMAT.get() == Some(&Format::Json) {
        Line { level: Level::ERROR, message: message.to_owned(), fields: Map::new() }.write();
    } else {
        send(format!("error: {message}\n"));
    }
}

/// Counts the lines that were left out of floods which are over, or of all floods.
pub fn sum_up_floods(is_final: bool) {
    let now = Instant::now();
    let summaries: Vec<_> =
        SITES.lock().values_mut().filter_map(|site| site.summary(now, is_final)).collect();
    summaries.iter().for_each(Line::write);
}

struct Line {
    level: Level,
    message: String,
    fields: Map<String, Value>,
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => value.clone_into(&mut self.message),
            name => _ = self.fields.insert(name.to_owned(), json!(value)),
        }
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.fields.insert(field.name().to_owned(), json!(value));
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().to_owned(), json!(value));
    }
}

impl Line {
    fn render(&self, format: Format, time: SystemTime) -> String {
        let time = humantime::format_rfc3339_micros(time);
        let mut text = match format {
            Format::Text => format!("{time} {:>5} {}", self.level.as_str(), self.message),
            Format::Json => {
                let level = self.level.as_str().to_ascii_lowercase();
                format!(r#"{{"time":"{time}","level":"{level}","message":{}"#, json!(self.message))
            }
        };
        for (name, value) in &self.fields {
            let _ = if format == Format::Text {
                write!(text, " {name}={value}")
            } else {
                write!(text, r#","{name}":{value}"#)
            };
        }
        // Whatever a caller has failed to escape, nothing can break the line.
        one_line(&text) + if format == Format::Text { "\n" } else { "}\n" }
    }

    fn text(&self) -> String {
        self.render(FORMAT.get().copied().unwrap_or(Format::Text), SystemTime::now())
    }

    fn write(&self) {
        send(self.text());
    }
}

/// One place in the code that warns.
struct Site {
    /// When its whole burst is available again.
    rested_at: Instant,
    /// The last line that was left out, and how many were.
    left_out: Option<(Line, u64)>,
}

impl Site {
    fn admit(&mut self, mut line: Line, now: Instant) -> Option<Line> {
        let before = self.left_out.take().map_or(0, |(_, lines)| lines);
        if self.rested_at > now + REFILL * (BURST - 1) {
            self.left_out = Some((line, before + 1));
            return None;
        }
        self.rested_at = self.rested_at.max(now) + REFILL;
        line.fields.extend((before > 0).then(|| ("suppressed".to_owned(), json!(before))));
        Some(line)
    }

    fn summary(&mut self, now: Instant, is_final: bool) -> Option<Line> {
        let is_over = self.rested_at + SUMMARY_DELAY <= now + REFILL * BURST;
        let (mut line, lines) = self.left_out.take_if(|_| is_final || is_over)?;
        line.message = format!("left out {}, of which the last was: {}", count(lines, "line"), line.message);
        line.fields.insert("suppressed".to_owned(), json!(lines));
        Some(line)
    }
}

struct Log;

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (about, now) = (event.metadata(), Instant::now());
        let mut line = Line { level: *about.level(), message: String::new(), fields: Map::new() };
        event.record(&mut line);
        let admitted = match line.level {
            Level::ERROR | Level::WARN => SITES
                .lock()
                .entry(about.callsite())
                .or_insert(Site { rested_at: now, left_out: None })
                .admit(line, now),
            _ => Some(line),
        };
        admitted.iter().for_each(Line::write);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(text: &str) -> Line {
        Line {
            level: Level::ERROR,
            message: text.to_owned(),
            fields: Map::from_iter([("key".to_owned(), json!(text))]),
        }
    }

    #[test]
    fn no_text_breaks_a_line_in_either_format() {
        let line = line("a\n2026 ERROR \"forged\"}\r\x1b[2J\u{2028}\u{85}");
        let [text, json] =
            [Format::Text, Format::Json].map(|format| line.render(format, SystemTime::UNIX_EPOCH));
        for rendered in [&text, &json] {
            assert_eq!(
                rendered.matches(|c: char| c.is_control() || c == '\u{2028}').count(),
                1,
                "{rendered}"
            );
        }
        assert!(text.starts_with("1970-01-01T00:00:00.000000Z ERROR a"));
        let parsed: Value = serde_json::from_str(&json).unwrap();
        assert!(
            parsed["level"] == "error"
                && parsed["key"].as_str().unwrap().starts_with("a\n2026 ERROR \"forged\"}")
        );
    }

    #[test]
    fn a_flood_gets_a_burst_and_then_a_line_a_second_and_every_line_left_out_is_counted() {
        let start = Instant::now();
        let mut site = Site { rested_at: start, left_out: None };
        assert_eq!((0..1000).filter_map(|_| site.admit(line("x"), start)).count(), BURST as usize);
        let later: Vec<_> = (0..50).filter_map(|_| site.admit(line("x"), start + REFILL)).collect();
        assert!(later.len() == 1 && later[0].fields["suppressed"] == 1000 - BURST);
        assert!(site.summary(start + 2 * REFILL, false).is_none());
        assert_eq!(site.summary(start + REFILL + SUMMARY_DELAY, false).unwrap().fields["suppressed"], 49);
        assert!(site.summary(start, true).is_none());
    }
}
