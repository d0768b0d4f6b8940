//! Which pages are in use, which are free, and which still hold a known prefix. To this, a slot for a
//! recurrent state is a page too.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use ring::digest::{Context, SHA256};

/// Names a whole prefix, and whose it is. It is a real digest, so that no prompt can pass for another.
pub(crate) type Digest = [u8; 32];

pub(crate) struct PageAllocator {
    pages: Vec<Page>,
    /// The last is taken first, so that memory that was never needed is never touched.
    free: Vec<u32>,
    known: HashMap<Digest, u32>,
    /// For each [`Retention`], the known pages that no sequence uses, from the longest unused on.
    idle: [BTreeMap<u64, (u32, Instant)>; 2],
    releases: u64,
    expiry: Duration,
    pub evictions: u64,
    pub expiries: u64,
}

/// Every brief page is evicted before any that is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retention {
    Brief,
    Kept,
}

#[derive(Clone, Default)]
struct Page {
    ref_count: u32,
    digest: Option<Digest>,
    /// The page's key in `idle`, while it is there.
    release: u64,
}

/// A copy of the pages' reference counts, to learn what preempting some sequences would free.
pub(crate) struct DryRun(Vec<u32>);

impl DryRun {
    /// Tells how many of the pages nobody else uses.
    pub fn release(&mut self, pages: &[u32]) -> usize {
        let mut freed = 0;
        for &page in pages {
            self.0[page as usize] -= 1;
            freed += usize::from(self.0[page as usize] == 0);
        }
        freed
    }
}

/// The digest of the empty prefix. Prefixes with different parts here are never shared.
pub(crate) fn scope(parts: &[&[u8]]) -> Digest {
    digest(
        parts
            .iter()
            .flat_map(|part| part.len().to_le_bytes().into_iter().chain(part.iter().copied())),
    )
}

pub(crate) fn extended(prefix: &Digest, tokens: &[u32]) -> Digest {
    digest(prefix.iter().copied().chain(tokens.iter().flat_map(|token| token.to_le_bytes())))
}

fn digest(bytes: impl Iterator<Item = u8>) -> Digest {
    let mut context = Context::new(&SHA256);
    let mut digest = Digest::default();
    context.update(&bytes.collect::<Vec<_>>());
    digest.copy_from_slice(context.finish().as_ref());
    digest
}

impl PageAllocator {
    pub fn new(count: usize, expiry: Duration) -> PageAllocator {
        let (known, idle) = Default::default();
        let pages = vec![Page::default(); count];
        let free = (0..count as u32).rev().collect();
        PageAllocator { pages, free, known, idle, releases: 0, expiry, evictions: 0, expiries: 0 }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.cached()
    }

    pub fn in_use(&self) -> usize {
        self.pages.len() - self.available()
    }

    pub fn cached(&self) -> usize {
        self.idle.iter().map(BTreeMap::len).sum()
    }

    /// A page to write in.
    pub fn take(&mut self) -> Option<u32> {
        self.take_within(usize::MAX)
    }

    /// The same, but a cached page is evicted for it if there are so many of those already.
    pub fn take_within(&mut self, most_cached: usize) -> Option<u32> {
        if self.free.is_empty() || self.cached() >= most_cached {
            self.evictions += u64::from(
                self.forget_oldest(Retention::Brief) || self.forget_oldest(Retention::Kept),
            );
        }
        self.free.pop().inspect(|&page| self.pages[page as usize].ref_count = 1)
    }

    pub fn is_known(&self, prefix: &Digest) -> bool {
        self.known.contains_key(prefix)
    }

    /// How many of these prefixes' pages count as available.
    pub fn idle_among(&self, prefixes: &[Digest]) -> usize {
        let found = prefixes.iter().filter_map(|digest| self.known.get(digest));
        found.filter(|&&page| self.pages[page as usize].ref_count == 0).count()
    }

    /// The known pages of `kept` never count as freed, since the sequence that wants the room will read them.
    pub fn dry_run(&self, kept: &[Digest]) -> DryRun {
        let mut ref_counts = self.pages.iter().map(|page| page.ref_count).collect::<Vec<_>>();
        for &page in kept.iter().map_while(|digest| self.known.get(digest)) {
            ref_counts[page as usize] += 1;
        }
        DryRun(ref_counts)
    }

    /// The page that ends a known prefix, to read.
    pub fn share(&mut self, prefix: &Digest) -> Option<u32> {
        let number = *self.known.get(prefix)?;
        self.leave_idle(number);
        self.pages[number as usize].ref_count += 1;
        Some(number)
    }

    /// Notes that a full page ends a prefix, unless another page that is in use does. An unused one gives
    /// way, since it would be evicted before the pages that follow it.
    pub fn publish(&mut self, page: u32, prefix: Digest) {
        match self.known.get(&prefix) {
            _ if self.expiry.is_zero() => return,
            Some(&other) if self.pages[other as usize].ref_count > 0 => return,
            Some(&other) => self.forget(other),
            None => {}
        }
        self.known.insert(prefix, page);
        self.pages[page as usize].digest = Some(prefix);
    }

    /// A sequence's last page is the first to go, since a page is of no use without those before it.
    pub fn release(
        &mut self,
        pages: impl DoubleEndedIterator<Item = u32>,
        retention: Retention,
        now: Instant,
    ) {
        for number in pages.rev() {
            let page = &mut self.pages[number as usize];
            page.ref_count -= 1;
            if page.ref_count == 0 && page.digest.is_none() {
                self.free.push(number);
            } else if page.ref_count == 0 {
                self.releases += 1;
                page.release = self.releases;
                self.idle[retention as usize].insert(page.release, (number, now));
            }
        }
    }

    /// Tells when the next prefix will expire.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let oldest = self.idle.iter().filter_map(|idle| idle.values().next());
            let &(page, released) = oldest.min_by_key(|(_, released)| *released)?;
            if released + self.expiry > now {
                return Some(released + self.expiry);
            }
            self.forget(page);
            self.expiries += 1;
        }
    }

    pub fn forget_all(&mut self) {
        while self.forget_oldest(Retention::Brief) || self.forget_oldest(Retention::Kept) {}
    }

    fn forget_oldest(&mut self, retention: Retention) -> bool {
        let oldest = self.idle[retention as usize].values().next().copied();
        oldest.inspect(|&(page, _)| self.forget(page)).is_some()
    }

    /// Frees a known page that no sequence uses.
    fn forget(&mut self, page: u32) {
        self.leave_idle(page);
        if let Some(digest) = self.pages[page as usize].digest.take() {
            self.known.remove(&digest);
        }
        self.free.push(page);
    }

    fn leave_idle(&mut self, page: u32) {
        for idle in &mut self.idle {
            idle.remove(&self.pages[page as usize].release);
        }
    }
}
