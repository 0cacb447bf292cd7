//! Values and runs of entries made from a fuzzer's input: mostly sound, so that recovery goes on.

use crate::value::{Extent, HEADER, inline_capacity};
use crate::{Entry, Value};
use nvmerail_device::{PageCount, PageNo};
use nvmerail_proto::fuzz_input::Input;
use nvmerail_proto::limits::{CHUNK, MAX_KEY, PAGE, narrow};
use nvmerail_proto::wire::Version;

/// Short keys are few, so that entries often meet on one.
fn key(input: &mut Input<'_>) -> Vec<u8> {
    let len = if input.one_in(4) { MAX_KEY - input.below(MAX_KEY) } else { 1 };
    vec![input.byte() % 32; len]
}

/// A sound value whose records lie from `next_page` on, which it advances.
pub fn value(input: &mut Input<'_>, next_page: &mut PageNo) -> Value {
    let key = key(input);
    let size: usize = narrow(input.number(22));
    let most_pages = CHUNK / PAGE - input.below(CHUNK / PAGE);
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < size {
        let len = (size - offset).min(CHUNK - offset % CHUNK).min(most_pages * PAGE);
        let is_inline = offset % CHUNK == 0 && len <= inline_capacity(key.len());
        let pages = if is_inline { HEADER } else { HEADER + PageCount::holding(len) };
        extents.push(Extent { start: *next_page, pages });
        *next_page = *next_page + pages;
        offset += len;
    }
    Value::new(&key, Version(input.number(64).max(1)), size, &extents)
}

/// One to eight entries, or now and then bytes that only resemble one.
pub fn run(input: &mut Input<'_>, next_page: &mut PageNo) -> Vec<u8> {
    let mut run = Vec::new();
    for _ in 0..=input.below(8) {
        let start = run.len();
        match input.below(64) {
            0..48 => Entry::Put(value(input, next_page)).encode(&mut run),
            48..62 => Entry::Delete(key(input).into()).encode(&mut run),
            62 => {
                let mut anywhere = PageNo(input.number(47));
                Entry::Put(value(input, &mut anywhere)).encode(&mut run);
            }
            _ => run.extend_from_slice(input.bytes(64)),
        }
        if input.one_in(64) {
            input.patch(&mut run[start..]);
        }
    }
    run
}
