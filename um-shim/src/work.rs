//! Running one of the program's copies or launches, with what it touches leased.
//!
//! An evicted page's address may show another page's bytes, so a pointer that the search missed
//! would corrupt data with no error. Each kernel's first launch is therefore *vetted*: it runs
//! alone, with access to everything that it did not name taken away, so that a miss is a fault.

use std::time::Instant;

use um::Error;
use um_core::program::{Launch, Use};

use crate::abi::{Address, Code, Extent, Handle, Outcome};
use crate::calls::Call;
use crate::driver;
use crate::lease_stream::LeaseStream;
use crate::pager::Pager;
use crate::peephole::{self, Peephole};
use crate::process::{self, Process, SETTINGS};
use crate::reach::{
    Conduct, Graphs, Holders, Kernels, Search, Table, Uses, WINDOW, goes_on, key_of,
};
use crate::streams::{LaneId, Streams};
use crate::summary::{self, Notes, say, stop};

/// A kernel that is known to use tables has what they name searched for more, up to this size.
const SMALL_HOLDER: u64 = 1 << 20;

/// One operation on one of the program's streams.
pub struct Work<'a> {
    pub pager: &'a mut Pager,
    pub holders: &'a mut Holders,
    streams: &'a mut Streams,
    notes: &'a mut Notes,
    /// `None` if the call runs nothing now. The driver still checks that its memory is mapped.
    lane: Option<LaneId>,
    pub stream: Handle,
}

/// Has `run` make a call that queues work on a stream, or adds it to the stream's capture.
pub fn submit(
    call: &Call,
    stream: Handle,
    run: impl FnOnce(&mut Work, &mut Kernels, &mut Graphs) -> Outcome,
) -> Outcome {
    begin(call, Some(call.stream(stream)), run)
}

/// Has `run` make a call that describes work for later.
pub fn prepare(
    call: &Call,
    run: impl FnOnce(&mut Work, &mut Kernels, &mut Graphs) -> Outcome,
) -> Outcome {
    begin(call, None, run)
}

fn begin(
    call: &Call,
    stream: Option<Handle>,
    run: impl FnOnce(&mut Work, &mut Kernels, &mut Graphs) -> Outcome,
) -> Outcome {
    let mut process = process::lock();
    let Some(Process { pager: Some(pager), streams, holders, kernels, graphs, notes, .. }) =
        process.as_deref_mut()
    else {
        drop(process);
        return call.pass();
    };
    let running = stream.filter(|stream| !streams.is_capturing(*stream));
    let lane = running.map(|stream| streams.enter(stream)).transpose()?;
    let stream = running.unwrap_or_else(|| pager.own_stream.handle() as Handle);
    pager.next_turn();
    let outcome = run(&mut Work { pager, holders, streams, notes, lane, stream }, kernels, graphs);
    outcome.and(lane.map_or(Ok(()), |lane| streams.leave(lane)))
}

fn failure(error: Error, stream: Handle) -> Code {
    summary::failure(error, driver::lasting_error(stream))
}

impl Work<'_> {
    /// Whether the call's work is queued, and not only described.
    pub fn runs(&self) -> bool {
        self.lane.is_some()
    }

    /// Adds the bytes to a lease, if they are ours. They must then lie in one allocation.
    pub fn claim(&mut self, extent: Extent, how: Use, uses: &mut Uses) -> Outcome {
        if extent.bytes == 0 || !self.pager.holds(extent.start) {
            return Ok(());
        }
        let (turn, offset) = (self.pager.turn, extent.start - self.pager.addresses.start);
        let allocation = self.pager.find(extent.start).ok_or(Code::INVALID_VALUE)?;
        if extent.bytes > allocation.room.end - extent.start {
            return Err(Code::INVALID_VALUE);
        }
        allocation.name(turn);
        let how = if self.lane.is_some() { how } else { Use::Read };
        uses.extend(allocation.paged.then_some((offset..offset + extent.bytes, how)));
        Ok(())
    }

    /// Makes a call that may touch each allocation from one of these addresses to its end.
    pub fn run_onwards(
        &mut self,
        call: &Call,
        starts: impl IntoIterator<Item = Address>,
    ) -> Outcome {
        let mut uses = Uses::new();
        for start in starts {
            let bytes = self.pager.find(start).map_or(0, |allocation| allocation.room.end - start);
            self.claim(Extent { start, bytes }, Use::Write, &mut uses)?;
        }
        self.run(key_of(call.name), &uses, || call.pass())
    }

    /// Readies the stream for work that waits for other streams, which must not wait for it.
    pub fn before_blocking(&mut self) -> Outcome {
        self.lane.map_or(Ok(()), |lane| self.streams.lane(lane).seal())
    }

    /// Keeps an allocation on the device for good.
    pub fn pin(&mut self, address: Address) -> Outcome {
        self.pager.pin(address).map_err(|error| failure(error, self.stream))
    }

    /// Makes a call that touches exactly these ranges.
    pub fn run(&mut self, key: u64, uses: &Uses, issue: impl FnOnce() -> Outcome) -> Outcome {
        if uses.is_empty() || !self.pager.is_leasing() {
            return issue();
        }
        self.leased(key, uses, |_, _| issue())
    }

    fn leased(
        &mut self,
        key: u64,
        uses: &Uses,
        issue: impl FnOnce(&Launch, &mut Streams) -> Outcome,
    ) -> Outcome {
        let failed = |error| failure(error, self.stream);
        let on = match self.lane.map(|lane| self.streams.lane(lane)) {
            Some(lane) => match lane.leased_on.take() {
                Some(on) => on,
                None => LeaseStream::new(self.pager, lane.handle, lane.context)?.map_err(failed)?,
            },
            None => self.pager.own_stream.clone().into(),
        };
        let Pager { heap, timer, .. } = &mut *self.pager;
        let handle = on.stream.handle() as Handle;
        timer.iter_mut().for_each(|timer| timer.before_waits(handle));
        let launch = heap.launch(key, uses, &on.stream).map_err(failed)?;
        timer.iter_mut().for_each(|timer| timer.after_waits(handle));
        let outcome = on.issue(|| issue(&launch, self.streams));
        launch.end().map_err(failed)?;
        timer.iter_mut().for_each(|timer| timer.after_kernel(handle, heap));
        if let Some(lane) = self.lane {
            self.streams.lane(lane).leased_on = Some(on);
        }
        outcome
    }

    /// Whether a launch has to be searched. A kernel of another device cannot reach paged memory.
    pub fn needs_search(&mut self) -> bool {
        self.pager.is_leasing()
            && self.lane.is_some_and(|lane| self.streams.lane(lane).device == self.pager.device)
    }

    /// Launches a kernel or a graph that was given these words.
    pub fn launch(&mut self, call: &Call, conduct: &mut Conduct, words: &[u64]) -> Outcome {
        let guarding = self.pager.is_guarding();
        if guarding && conduct.touches_all {
            let uses = self.everything();
            return self
                .watch_size(conduct, &uses, |work| work.run(conduct.key, &uses, || call.pass()));
        }
        let mut search = Search::default();
        let everywhere = self.holders.everywhere();
        if guarding {
            // Any argument may lead to a table when it is a pointer for the first time.
            let novel = conduct.novel_pointers(words, &self.pager.addresses);
            let all = !conduct.vetted || conduct.table_holder_bytes > 0;
            if all || !novel.is_empty() {
                let suspects = if all { [words, &everywhere].concat() } else { novel.clone() };
                self.read_tables(conduct, &suspects, !novel.is_empty(), &mut search)?;
            }
        }
        search.follow(words, self.pager, self.holders);
        search.follow(&everywhere, self.pager, self.holders);
        let vets = guarding && (!conduct.vetted || SETTINGS.check);
        self.watch_size(conduct, &search.uses, |work| match vets {
            true => work.vet(call, conduct, &search.uses),
            false => work.run(conduct.key, &search.uses, || call.pass()),
        })?;
        conduct.vetted |= vets;
        Ok(())
    }

    fn everything(&mut self) -> Uses {
        let (turn, base) = (self.pager.turn, self.pager.addresses.start);
        let named = self.pager.allocations().filter_map(|allocation| {
            allocation.name(turn);
            let room = &allocation.room;
            allocation.paged.then(|| (room.start - base..room.end - base, Use::Write))
        });
        named.collect()
    }

    /// Notes for the summary if the launch runs partly in place.
    fn watch_size(
        &mut self,
        conduct: &Conduct,
        uses: &Uses,
        launch: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let sizes = || uses.iter().map(|(range, _)| range.end - range.start);
        let bytes: u64 = sizes().sum();
        if bytes < self.pager.budget / 2 {
            return launch(self);
        }
        let before = self.pager.manager.stats().in_place_maps;
        launch(self)?;
        if self.pager.manager.stats().in_place_maps > before {
            let most = self.notes.in_place.entry(conduct.name.clone()).or_default();
            *most = (bytes, sizes().max().unwrap_or(0)).max(*most);
        }
        Ok(())
    }

    /// Follows the pointers that kernels have left in the memory that `words` lead to. That waits
    /// for the stream, so it is repeated only for a kernel that was found to need it.
    fn read_tables(
        &mut self,
        conduct: &mut Conduct,
        words: &[u64],
        novel: bool,
        search: &mut Search,
    ) -> Outcome {
        let started = Instant::now();
        let mut largest = u64::MAX;
        if !conduct.vetted {
            self.wait_for_all(conduct)?;
        } else if !novel {
            largest = conduct.table_holder_bytes.max(SMALL_HOLDER);
            *self.notes.read_first.entry(conduct.name.clone()).or_default() += 1;
        }
        search.tables = Some(Vec::new());
        search.follow(words, self.pager, self.holders);
        // Only what the tables lead to in turn is held to that size.
        let named: Vec<Address> =
            search.tables.iter().flatten().map(|table| table.holder.start).collect();
        while let Some(table) = search.tables.as_mut().and_then(Vec::pop) {
            let (start, holder_bytes) = (table.start, table.holder.end - table.holder.start);
            if holder_bytes > largest && !named.contains(&table.holder.start) {
                continue;
            }
            let words = self.read(&table)?;
            let end = start + 8 * words.len() as u64;
            let mut pointers: Vec<_> = (start..).step_by(8).zip(words).collect();
            pointers.retain(|(_, word)| self.holders.is_address(*word, self.pager));
            for &(at, word) in &pointers {
                let elsewhere = !table.holder.contains(&word) && self.pager.find(word).is_some();
                if elsewhere && !self.holders.stored(at..at + 8).eq([word]) {
                    conduct.table_holder_bytes = conduct.table_holder_bytes.max(holder_bytes);
                }
                search.follow(&[word], self.pager, self.holders);
            }
            if goes_on(pointers.last().map(|(at, _)| *at), end) {
                search.suspect(Table { start: end, ..table });
            }
        }
        search.tables = None;
        self.notes.vetting += started.elapsed();
        Ok(())
    }

    /// The first words of a table, as they are after the stream's work so far.
    fn read(&mut self, table: &Table) -> Outcome<Vec<u64>> {
        let (start, stream) = (table.start, self.stream);
        let mut words = vec![0; ((table.holder.end - start).min(WINDOW) / 8) as usize];
        let (to, bytes) = (words.as_mut_ptr() as Address, size_of_val(&words[..]) as u64);
        let mut uses = Uses::new();
        self.claim(Extent { start, bytes }, Use::Read, &mut uses)?;
        // SAFETY: the vector has that many bytes, and outlives the waits. The source is leased.
        unsafe {
            if let Some(peephole) = self.peephole(start, bytes) {
                return self
                    .run(0, &uses, || peephole.read(to, start, bytes, stream))
                    .map(|()| words);
            }
            let copied =
                self.run(0, &uses, || driver::cuMemcpyDtoHAsync_v2(to, start, bytes, stream));
            driver::synchronize(stream)?;
            // Addresses that the program has reserved for itself may have nothing mapped.
            if self.pager.holds(start) { copied.map(|()| words) } else { Ok(words) }
        }
    }

    /// The kernel for small reads, if it can read these bytes on this stream.
    pub fn peephole(&mut self, from: Address, bytes: u64) -> Option<Peephole> {
        let small = self.pager.holds(from) && (1..=peephole::MOST_BYTES).contains(&bytes);
        let context = self.streams.lane(self.lane?).context;
        let current = || driver::current_context() == Ok(context);
        self.pager.peephole.filter(|_| small && context == self.pager.context && current())
    }

    fn wait_for_all(&mut self, conduct: &Conduct) -> Outcome {
        self.streams.wait_for_all(|| say_waiting(conduct))
    }

    fn vet(&mut self, call: &Call, conduct: &Conduct, uses: &Uses) -> Outcome {
        let started = Instant::now();
        self.wait_for_all(conduct)?;
        let (lane, stream) = (self.lane, self.stream);
        let outcome = self.leased(conduct.key, uses, |launch, streams| {
            launch.isolate().map_err(|error| failure(error, stream))?;
            let ran = call.pass().and_then(|()| {
                lane.map_or(Ok(()), |lane| streams.leave(lane))?;
                streams.wait_for_all(|| say_waiting(conduct))
            });
            if ran == Err(Code::ILLEGAL_ADDRESS) {
                stop(&format_args!(
                    "{} touched memory that um did not foresee. If the program runs without um, \
                     add {}, and it runs with everything mapped",
                    describe(conduct),
                    cure(conduct),
                ));
            }
            ran
        });
        self.notes.vetting += started.elapsed();
        outcome
    }
}

fn describe(conduct: &Conduct) -> String {
    format!("the {}kernel {}", if conduct.is_graph { "graph with the " } else { "" }, conduct.name)
}

fn cure(conduct: &Conduct) -> String {
    format!("--touches-all {}", shlex::try_quote(&conduct.name).unwrap_or_default())
}

fn say_waiting(conduct: &Conduct) {
    say(format_args!(
        "still waiting to run {} alone. If kernels here wait for the host or for each other, add {}",
        describe(conduct),
        cure(conduct),
    ));
}
