//! The relay of an event stream. Streaming and blocking clients share all of it but the sink.

use std::time::Duration;

use http::StatusCode;
use tacho_core::api::accumulator::Accumulator;
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::injected_filter::InjectedFieldFilter;
use tacho_core::api::reader::{Event, Reader};
use tacho_core::api::reply::{Malformed, Reply};
use tacho_core::api::responses::ResponseProgress;
use tacho_core::wire::buffer_pool;
use tacho_core::wire::sse::{EventTooLarge, Frame, Framer};

use super::response::Relay;
use super::{LastBytes, Unsent, counts};
use crate::clock;
use crate::limits::Reservation;
use crate::proxy::attempt::Conversion;
use crate::proxy::error::ProxyError;

/// How long a finish chunk is held back for the `usage` or `timings` that is to be moved onto it.
const FINISH_CHUNK_TIMEOUT: Duration = Duration::from_millis(50);

/// A wait for the client that is longer than this marks it as slow. A shorter one is only task scheduling.
const SLOW_CLIENT_WAIT: Duration = Duration::from_millis(20);

enum Sink {
    Client(InjectedFieldFilter),
    Whole(Accumulator),
    /// The attempt's translation, which streams or gathers as the client asked.
    Translation,
}

struct Stream {
    reader: Reader,
    sink: Sink,
    reservation: Reservation,
    /// The id and event count of a Responses API stream that is relayed untranslated.
    progress: Option<Box<ResponseProgress>>,
    has_events: bool,
    /// Whether the body has ended, so that the frame in hand may be only part of one.
    is_at_end: bool,
}

impl Relay<'_> {
    pub(super) async fn events(mut self, opening: Vec<u8>) -> Result<Unsent, ProxyError> {
        let dialect = self.attempt.dialect.on(self.attempt.upstream_route);
        let sink = match self.attempt.conversion {
            Conversion::Translated(_) => Sink::Translation,
            Conversion::Passthrough(injected) if self.is_streaming => {
                Sink::Client(InjectedFieldFilter::new(injected, dialect))
            }
            Conversion::Passthrough(_) => Sink::Whole(
                Accumulator::new(self.attempt.upstream_route, dialect)
                    .forcing_one_tool(self.forces_one_tool),
            ),
        };
        let mut stream = Stream {
            reader: Reader::new(self.attempt.upstream_route.protocol()),
            progress: (self.attempt.upstream_route == Route::Responses
                && matches!(sink, Sink::Client(_)))
            .then(Box::default),
            sink,
            reservation: self.exchange.gateway.memory.reservation(),
            has_events: false,
            is_at_end: false,
        };
        let last_event = self.read_events(&mut stream, opening).await;
        if let Sink::Client(filter) = &mut stream.sink {
            filter.release(&mut self.exchange.downstream.unsent);
        }
        if self.exchange.downstream.protocol() == Protocol::Responses {
            self.exchange.downstream.progress = match &self.attempt.conversion {
                Conversion::Translated(translation) => Some(Box::new(translation.progress())),
                Conversion::Passthrough(_) => {
                    stream.progress.filter(|progress| progress.events > 0)
                }
            };
        }
        let last_event = match last_event {
            // Every choice has finished and has its counts. Only the terminating event is missing, so the reply succeeds.
            Err(proxy_error)
                if matches!(
                    proxy_error.error.code,
                    Code::UpstreamStreamCut | Code::IdleTimeout
                ) && self.attempt.meter.has_finished_with_counts() =>
            {
                self.attempt.meter.end_at_last_chunk();
                Vec::new()
            }
            other => other?,
        };
        Ok(match stream.sink {
            Sink::Client(_) => Unsent::Ready(LastBytes::Stream(last_event)),
            Sink::Whole(accumulator) => {
                let whole = accumulator.finish(self.attempt.meter.summed_usage());
                Unsent::Ready(LastBytes::Whole(stream.reservation.attach(whole)))
            }
            Sink::Translation => Unsent::Untranslated(stream.reservation),
        })
    }

    /// Reads the stream to its end, and returns its terminating event, if it had one, without sending it.
    async fn read_events(
        &mut self,
        stream: &mut Stream,
        opening: Vec<u8>,
    ) -> Result<Vec<u8>, ProxyError> {
        let limit = self.exchange.setup.config.limits.event;
        let mut framer = Framer::new(limit);
        let mut arrival = Some(opening);
        loop {
            match arrival {
                Some(bytes) => framer.push(bytes),
                None => {
                    framer.close();
                    stream.is_at_end = true;
                }
            }
            while let Some(frame) = framer
                .next_frame()
                .map_err(|EventTooLarge| self.too_large("an event", limit, "event"))?
            {
                if self.take_frame(stream, &frame)? {
                    self.check_finished(stream, true)?;
                    return Ok(frame.raw.to_vec());
                }
            }
            if stream.is_at_end {
                self.check_finished(stream, false)?;
                return Ok(Vec::new());
            }
            let is_withholding = self.exchange.downstream.held_bytes() > 0;
            if is_withholding {
                // What has come will not reach the client yet, so it must not count as a sign of life.
                self.exchange.downstream.flush();
            }
            if is_withholding || matches!(stream.sink, Sink::Translation) {
                self.exchange
                    .deadlines
                    .keep_alive_if_silent(&mut self.exchange.downstream, clock::now());
            }
            self.flush_to_client(stream, framer.buffered()).await?;
            arrival = self.next_bytes(stream).await?;
        }
    }

    /// Meters a frame and gives it to the sink. Tells whether it was the last.
    fn take_frame(&mut self, stream: &mut Stream, frame: &Frame<'_>) -> Result<bool, ProxyError> {
        let data = frame.data().unwrap_or_default();
        match (stream.reader.frame(frame, &data), &mut stream.sink) {
            (Ok(Event::Chunk(chunk)), _) => {
                self.take_chunk(stream, frame, &data, &chunk)?;
                return Ok(chunk.is_last);
            }
            (Ok(Event::Done), _) => return Ok(true),
            (Ok(Event::Failure(report)), _) => return Err(self.reported(StatusCode::OK, report)),
            (Ok(Event::NonProtocol), Sink::Client(filter)) if !stream.is_at_end => {
                filter.release(&mut self.exchange.downstream.unsent);
                self.exchange.downstream.unsent.extend_from_slice(frame.raw);
            }
            (Ok(Event::NonProtocol), _) => {}
            (Err(_), _) if stream.is_at_end => {
                return Err(self.cut("in the middle of an event").into());
            }
            (Err(why), _) => {
                let problem = format_args!("sent an event that cannot be used: {why}");
                return Err(self.invalid(problem).into());
            }
        }
        Ok(false)
    }

    fn take_chunk(
        &mut self,
        stream: &mut Stream,
        frame: &Frame<'_>,
        json: &[u8],
        chunk: &Reply<'_>,
    ) -> Result<(), ApiError> {
        stream.has_events = true;
        self.attempt.meter.observe_chunk(chunk, self.body.arrived);
        if let Some(entry) = self.exchange.timeline_entry.as_mut().filter(|_| chunk.has_output()) {
            entry.output(self.body.arrived, &self.attempt.meter);
        }
        if let Some(held) = self
            .exchange
            .output
            .held_tokens()
            .filter(|&held| self.attempt.meter.min_output_tokens() > held)
        {
            let problem =
                format!("ran past the {held} output tokens that the budget holds, so it was cut");
            return Err(self.attempt.upstream().error(Code::OutputOverCap, problem));
        }
        if chunk.has_output() || chunk.finishes_a_choice() {
            self.exchange.deadlines.output_began();
            self.exchange.deadlines.ignores_disconnect = self.attempt.meter.is_finished(false);
            self.exchange.deadlines.drains_for_usage = self.attempt.dialect.may_hide_reasoning;
        }
        if chunk.has_output() || chunk.begins_reasoning.is_some() {
            self.exchange.deadlines.may_be_reasoning = self.attempt.meter.is_reasoning();
        }
        // The last event is sent only if the request succeeds.
        if let Some(progress) = stream.progress.as_mut().filter(|_| !chunk.is_last) {
            progress.note(json);
        }
        let added = match &mut stream.sink {
            Sink::Client(_) if chunk.is_last => Ok(()),
            Sink::Client(filter) => {
                filter.pass(
                    frame,
                    json,
                    chunk,
                    buffer_pool::ensure_allocated(&mut self.exchange.downstream.unsent),
                );
                if chunk.is_progress && self.exchange.downstream.is_committed() {
                    self.exchange.downstream.stop_buffering();
                }
                Ok(())
            }
            Sink::Whole(accumulator) => accumulator.add(json, chunk),
            Sink::Translation => self.translate(json),
        };
        added.map_err(|why| self.unusable(why))?;
        if chunk.has_output() && self.is_streaming {
            self.exchange.downstream.begin_output();
            self.exchange.replayable = None;
            self.exchange.note_progress(self.attempt, self.body.arrived);
        }
        self.check_reply_size(self.bytes_held(stream))
    }

    fn translate(&mut self, json: &[u8]) -> Result<(), Malformed> {
        let Conversion::Translated(translation) = &mut self.attempt.conversion else {
            return Ok(());
        };
        if !translation.has_begun()
            && let Some(tokens) = self.attempt.meter.input_so_far()
        {
            translation.set_input(counts(&tokens));
        }
        translation.add(json, &mut self.exchange.downstream.unsent)
    }

    /// About how much of the reply is being kept in memory.
    fn bytes_held(&self, stream: &Stream) -> usize {
        let by_sink = match (&stream.sink, &self.attempt.conversion) {
            (Sink::Whole(accumulator), _) => accumulator.size(),
            (_, Conversion::Translated(translation)) => translation.size(),
            _ => 0,
        };
        by_sink + self.exchange.downstream.held_bytes()
    }

    /// Sends a streaming client what has come, and accounts for what is kept.
    async fn flush_to_client(
        &mut self,
        stream: &mut Stream,
        unframed_bytes: usize,
    ) -> Result<(), ApiError> {
        let bytes = unframed_bytes + self.bytes_held(stream);
        stream.reservation.resize(bytes)?;
        if self.is_streaming {
            self.flush_and_wait_for_room().await?;
        }
        Ok(())
    }

    pub(super) async fn flush_and_wait_for_room(&mut self) -> Result<(), ApiError> {
        if !self.exchange.downstream.flush() {
            let waiting_since = clock::now();
            Box::pin(self.exchange.deadlines.wait_for_room(
                &self.exchange.downstream,
                &self.attempt.placement.slot,
                self.exchange.setup.config.timeouts.client,
            ))
            .await?;
            if clock::since(waiting_since) > SLOW_CLIENT_WAIT {
                self.attempt.meter.stop_timing();
                if let Some(entry) = &mut self.exchange.timeline_entry {
                    entry.stop_timing();
                }
            }
        }
        Ok(())
    }

    async fn next_bytes(&mut self, stream: &mut Stream) -> Result<Option<Vec<u8>>, ApiError> {
        if let Sink::Client(filter) = &mut stream.sink
            && filter.is_waiting()
        {
            if let Ok(arrival) =
                Box::pin(tokio::time::timeout(FINISH_CHUNK_TIMEOUT, self.next())).await
            {
                return arrival;
            }
            filter.release(&mut self.exchange.downstream.unsent);
            self.exchange.downstream.flush();
        }
        self.next().await
    }

    /// `[DONE]` does not prove success, and neither does a body that ends cleanly.
    fn check_finished(&self, stream: &Stream, saw_done: bool) -> Result<(), ApiError> {
        if !stream.has_events {
            self.exchange
                .gateway
                .telemetry
                .metrics
                .count_empty_stream(self.attempt.upstream().name());
            return Err(self.invalid("sent neither JSON nor a stream with any event in it"));
        }
        if self.attempt.meter.is_finished(saw_done) {
            Ok(())
        } else {
            Err(self.cut("before its finish reason"))
        }
    }

    pub(super) fn cut(&self, place: &str) -> ApiError {
        self.attempt
            .upstream()
            .error(Code::UpstreamStreamCut, format_args!("ended its stream {place}"))
    }
}
