//! Reading a range of one version of a file, many pieces at once.

use std::collections::VecDeque;
use std::ops::Range;

use super::background::Background;
use super::{File, WINDOW};
use crate::{Buffer, Client, Completion, Error, ErrorKind, Operation};
use nvmerail_proto::limits::narrow;
use nvmerail_proto::parts::PART_SIZE;
use nvmerail_proto::text::Escaped;

/// What one operation reads.
struct Piece {
    key: Vec<u8>,
    offset: u64,
    len: usize,
}

impl File {
    /// The bytes that it has of `length` from `offset` on.
    pub fn range(&self, offset: u64, length: u64) -> Result<Range<u64>, Error> {
        let left = self.stat.size.checked_sub(offset);
        let left = left.ok_or_else(|| Error::out_of_range(&self.key, Some(self.stat), self.stat.size))?;
        Ok(offset..offset + left.min(length))
    }

    fn piece_size(&self) -> usize {
        self.list.map_or(PART_SIZE, |list| list.part_size)
    }

    fn pieces(&self, mut range: Range<u64>) -> impl Iterator<Item = Piece> {
        let size = self.piece_size() as u64;
        std::iter::from_fn(move || {
            let (start, len) = (range.start, (size - range.start % size).min(range.end - range.start));
            range.start += len;
            let (key, offset) = match self.list {
                Some(list) => (list.upload.part_key(narrow(start / size)), start % size),
                None => (self.key.clone(), start),
            };
            (len > 0).then(|| Piece { key, offset, len: narrow(len) })
        })
    }

    fn get<'a>(&self, piece: &'a Piece, buffer: Buffer) -> Operation<'a> {
        let operation = Operation::get_range(&piece.key, piece.offset, piece.len as u64, buffer);
        // A part never changes.
        if self.is_in_parts() { operation } else { operation.only(self.is_current()) }
    }
}

impl Client {
    /// Passes `length` bytes of a file from `offset` on, or as many as there are, to `sink`. Each piece has passed its
    /// CRCs by then. It holds about 128 MiB at most, and `sink` may take any time.
    ///
    /// If the file is replaced or deleted meanwhile, it may fail with [`ErrorKind::ConditionFailed`].
    pub fn read<E: From<Error>>(
        &mut self,
        file: &File,
        offset: u64,
        length: u64,
        mut sink: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let range = file.range(offset, length)?;
        let buffer_len = file.piece_size().min(narrow(range.end - range.start));
        let (mut pieces, mut spare) = (file.pieces(range), None);
        self.note_use(file)?;
        let background = Background::start(self, |_| Ok(()))?;
        // The pieces from number `first` on, each with its length and perhaps its completion.
        let (mut window, mut first) = (VecDeque::<(usize, Option<Completion>)>::new(), 0);
        loop {
            while window.len() * buffer_len < WINDOW * PART_SIZE
                && let Some(piece) = pieces.next()
            {
                let buffer = spare.take().unwrap_or_else(|| vec![0; buffer_len].into());
                background.submit(file.get(&piece, buffer).tag(first + window.len() as u64));
                window.push_back((piece.len, None));
            }
            while window.front().is_some_and(|(_, done)| done.is_none()) {
                let done = background.wait(self)?;
                let place: usize = narrow(done.tag - first);
                window[place].1 = Some(done);
            }
            let Some((len, Some(done))) = window.pop_front() else { return Ok(()) };
            self.check_piece(file, len, &done)?;
            (spare, first) = (done.buffer, first + 1);
            sink(&spare.as_deref().unwrap_or_default()[..len])?;
        }
    }

    /// Fills as much of `buffer` as the file has from `offset` on, with no copy. Returns how much that is.
    #[doc(hidden)]
    pub fn read_into(&mut self, file: &File, offset: u64, mut buffer: Buffer) -> Result<usize, Error> {
        let pieces = Vec::from_iter(file.pieces(file.range(offset, buffer.len() as u64)?));
        self.note_use(file)?;
        let mut cut = |len| {
            let rest = buffer.split_off(len);
            std::mem::replace(&mut buffer, rest)
        };
        let all = self.call_all(pieces.iter().map(|piece| file.get(piece, cut(piece.len))));
        pieces
            .iter()
            .zip(&all)
            .map(|(piece, done)| self.check_piece(file, piece.len, done).map(|()| piece.len))
            .sum()
    }

    /// So that a cache keeps the list for as long as its parts.
    fn note_use(&mut self, file: &File) -> Result<(), Error> {
        if file.is_in_parts() { self.touch(&file.key).map(drop) } else { Ok(()) }
    }

    fn check_piece(&mut self, file: &File, len: usize, done: &Completion) -> Result<(), Error> {
        match &done.result {
            Ok(outcome) if outcome.len == len => Ok(()),
            Ok(_) => Err(self.explain(file, Error::not_found(&file.key))),
            Err(error) => Err(self.explain(file, error.clone())),
        }
    }

    /// Turns the error of a piece into that of its file.
    pub(super) fn explain(&mut self, file: &File, error: Error) -> Error {
        use ErrorKind::{ConditionFailed, Corrupt, NotFound, OutOfRange};
        let key = Escaped(&file.key);
        if !matches!(error.kind(), NotFound | ConditionFailed | OutOfRange) {
            return Error::new(error.kind(), format!("cannot read key \"{key}\": {error}"));
        }
        match self.stat(&file.key) {
            Err(error) => error,
            Ok(now) if now == Some(file.stat) => Error::new(
                Corrupt,
                format!(
                    "key \"{key}\" has lost a part, to a cache's eviction or with a drive; store it anew"
                ),
            ),
            Ok(_) => Error::new(
                ConditionFailed,
                format!("key \"{key}\" was replaced or deleted while it was read; read it again"),
            ),
        }
    }
}
