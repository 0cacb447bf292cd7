//! Stores some values, then reads them all at once into registered buffers, with no copy.
//!
//! ```text
//! cargo run --example client -- tcp://127.0.0.1:7400 [TOKEN_FILE]
//! ```

use nvmerail::client::{Client, Condition, Operation, Options};
use nvmerail::config::Token;

const VALUES: u8 = 16;
const SIZE: usize = 1 << 20;

fn main() -> std::process::ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        },
        |()| std::process::ExitCode::SUCCESS,
    )
}

fn run() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let url = arguments.next().ok_or("usage: client URL [TOKEN_FILE]")?;
    let mut options = Options::new();
    if let Some(token_file) = arguments.next() {
        options = options.token(Token::from_file(token_file)?);
    }
    let mut client = Client::connect_with(&url, options)?;
    let key = |number: u8| format!("example/{}/{number}", std::process::id());

    // A blocking call returns once the value would survive a power cut.
    for number in 0..VALUES {
        client.put_if(key(number), &vec![number; SIZE], Condition::IfAbsent)?;
    }

    // Each read takes a buffer, and its completion hands it back with the value in it.
    for (number, buffer) in (0..).zip(client.buffers(VALUES.into(), SIZE)?) {
        client.submit(Operation::get(key(number).as_bytes(), buffer).tag(number.into()));
    }
    while let Some(done) = client.wait() {
        let read = done.result?;
        let buffer = done.buffer.ok_or("a read that succeeds returns its buffer")?;
        assert!(buffer[..read.len].iter().all(|&byte| u64::from(byte) == done.tag));
        println!("value {:2}: {} bytes, version {}", done.tag, read.len, read.version);
    }

    for number in 0..VALUES {
        client.delete(key(number))?;
    }
    Ok(())
}
