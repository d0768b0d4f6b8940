//! Small buffers that a thread has just finished with.
//!
//! The allocator goes through a whole page of blocks before it reuses one, so each event would miss the cache.

use std::cell::RefCell;

use smallvec::SmallVec;

/// One buffer for an event as it comes, and one for it as it goes.
const MAX_BUFFERS: usize = 2;

/// A stream may keep one while it waits for its first output.
const MAX_CAPACITY: usize = 2048;

thread_local! {
    static POOL: RefCell<SmallVec<[Vec<u8>; MAX_BUFFERS]>> = const { RefCell::new(SmallVec::new_const()) };
}

/// Gives a buffer that has no memory a spare one's, if there is one.
pub fn ensure_allocated(buffer: &mut Vec<u8>) -> &mut Vec<u8> {
    if buffer.capacity() == 0 {
        *buffer = POOL.with_borrow_mut(SmallVec::pop).unwrap_or_default();
    }
    buffer
}

pub fn keep(mut buffer: Vec<u8>) {
    POOL.with_borrow_mut(|pool| {
        if pool.len() < MAX_BUFFERS && (1..=MAX_CAPACITY).contains(&buffer.capacity()) {
            buffer.clear();
            pool.push(buffer);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_few_small_buffers_are_kept_and_none_with_its_contents() {
        for size in [MAX_CAPACITY + 1, 10, 20, 30].into_iter() {
            keep(vec![7; size]);
        }
        assert_eq!(ensure_allocated(&mut vec![1]), &[1]);
        let supplied = [(); 3].map(|()| std::mem::take(ensure_allocated(&mut Vec::new())));
        assert_eq!(
            supplied.map(|buffer| (buffer.len(), buffer.capacity())),
            [(0, 20), (0, 10), (0, 0)]
        );
    }
}
