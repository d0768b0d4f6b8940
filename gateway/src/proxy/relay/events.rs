//! The relay of an event stream. Streaming and blocking clients share all of it but the sink.

use std::time::{Duration, Instant};

use http::StatusCode;
use tacho_core::api::error::{ApiError, Code};
use tacho_core::api::gatherer::Gatherer;
use tacho_core::api::injected_filter::InjectedFieldFilter;
use tacho_core::api::plan::InjectedFields;
use tacho_core::api::reader::{Event, Reader};
use tacho_core::api::reply::Reply;
use tacho_core::api::responses::ResponseProgress;
use tacho_core::api::route::{Protocol, Route};
use tacho_core::api::translate::Translation;
use tacho_core::wire::buffer_pool;
use tacho_core::wire::sse::{EventTooLarge, Frame, Framer};

use super::{Ending, LastBytes, Relay, counts};
use crate::proxy::memory::Reservation;
use crate::proxy::proxy_error::ProxyError;

/// The longest that a finish chunk waits for the member that belongs on it.
const FINISH_CHUNK_TIMEOUT: Duration = Duration::from_millis(50);

/// A shorter wait is the connection's task taking its turn, and not the client's doing.
const SLOW_CLIENT_WAIT: Duration = Duration::from_millis(20);

enum Sink {
    Client(InjectedFieldFilter),
    Whole(Gatherer),
    Translated(Box<Translation>),
}

struct Stream {
    reader: Reader,
    sink: Sink,
    reservation: Reservation,
    /// For a stream of Responses that is relayed as it is.
    progress: Option<Box<ResponseProgress>>,
    has_events: bool,
    /// Whether the body has ended, so that the frame in hand may be only part of one.
    is_at_end: bool,
}

impl Sink {
    fn is_streamed(&self) -> bool {
        match self {
            Sink::Client(_) => true,
            Sink::Whole(_) => false,
            Sink::Translated(translation) => translation.is_streamed(),
        }
    }

    fn size(&self) -> usize {
        match self {
            Sink::Client(_) => 0,
            Sink::Whole(gatherer) => gatherer.size(),
            Sink::Translated(translation) => translation.size(),
        }
    }
}

impl Relay<'_> {
    pub(super) async fn events(
        mut self,
        opening: Vec<u8>,
        streaming: Option<InjectedFields>,
    ) -> Result<Ending, ProxyError> {
        let dialect = self.dialect.on(self.route);
        let sink = match (self.translation.take(), streaming) {
            (Some(translation), _) => Sink::Translated(translation),
            (None, Some(injected)) => Sink::Client(InjectedFieldFilter::new(injected, dialect)),
            (None, None) => Sink::Whole(
                Gatherer::new(self.route, dialect).forcing_one_tool(self.forces_one_tool),
            ),
        };
        let mut stream = Stream {
            reader: Reader::new(self.route.protocol()),
            progress: (self.route == Route::Responses && matches!(sink, Sink::Client(_)))
                .then(Box::default),
            sink,
            reservation: self.gateway.memory.reservation(),
            has_events: false,
            is_at_end: false,
        };
        let last_event = self.read_events(&mut stream, opening).await;
        if let Sink::Client(filter) = &mut stream.sink {
            filter.release(&mut self.downstream.unsent);
        }
        if self.downstream.protocol() == Protocol::Responses {
            self.downstream.progress = match &stream.sink {
                Sink::Translated(translation) => Some(Box::new(translation.progress())),
                _ => stream.progress.filter(|progress| progress.events > 0),
            };
        }
        let last_event = match last_event {
            // Everything but the goodbye has come.
            Err(proxy_error)
                if matches!(
                    proxy_error.error.code,
                    Code::UpstreamStreamCut | Code::IdleTimeout
                ) && self.meter.has_it_all() =>
            {
                self.meter.end_at_last_chunk();
                Vec::new()
            }
            other => other?,
        };
        Ok(match stream.sink {
            Sink::Client(_) => Ending::AsItCame(LastBytes::Stream(last_event)),
            Sink::Whole(gatherer) => {
                let whole = gatherer.finish(self.meter.summed_usage());
                Ending::AsItCame(LastBytes::Whole(stream.reservation.attach(whole)))
            }
            Sink::Translated(translation) => Ending::Translated(translation, stream.reservation),
        })
    }

    /// Reads to the end, and returns the event that says so, if there was one, without sending it.
    async fn read_events(
        &mut self,
        stream: &mut Stream,
        opening: Vec<u8>,
    ) -> Result<Vec<u8>, ProxyError> {
        let limit = self.config.limits.event;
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
            if matches!(stream.sink, Sink::Translated(_)) {
                self.deadlines.keep_alive_if_silent(self.downstream, Instant::now());
            }
            self.pass_on(stream, framer.buffered()).await?;
            arrival = self.next_for(stream).await?;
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
            (Ok(Event::Aside), Sink::Client(filter)) if !stream.is_at_end => {
                filter.release(&mut self.downstream.unsent);
                self.downstream.unsent.extend_from_slice(frame.raw);
            }
            (Ok(Event::Aside), _) => {}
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
        self.meter.observe_chunk(chunk, self.body.arrived);
        if let Some(held) = self.held_output.filter(|&held| self.meter.least_output() > held) {
            let problem =
                format!("ran past the {held} output tokens that the budget holds, so it was cut");
            return Err(self.deadlines.upstream.error(Code::OutputOverCap, problem));
        }
        if chunk.has_output() || chunk.finishes_a_choice() {
            self.deadlines.output_began();
            self.deadlines.outlasts_client = self.meter.is_finished(false);
            self.deadlines.reads_on_for_usage = self.dialect.may_hide_reasoning;
        }
        if chunk.has_output() || chunk.begins_reasoning.is_some() {
            self.deadlines.may_be_reasoning = self.meter.is_reasoning();
        }
        // The last event is sent only if the request succeeds.
        if let Some(progress) = stream.progress.as_mut().filter(|_| !chunk.is_last) {
            progress.note(json);
        }
        let added = match &mut stream.sink {
            Sink::Client(_) if chunk.is_last => Ok(()),
            Sink::Client(filter) => {
                filter.pass(frame, json, chunk, buffer_pool::supply(&mut self.downstream.unsent));
                if chunk.is_progress && self.downstream.is_committed() {
                    self.downstream.let_flow();
                }
                Ok(())
            }
            Sink::Whole(gatherer) => gatherer.add(json, chunk),
            Sink::Translated(translation) => {
                if !translation.has_begun()
                    && let Some(tokens) = self.meter.input_so_far()
                {
                    translation.set_input(counts(&tokens));
                }
                translation.add(json, &mut self.downstream.unsent)
            }
        };
        added.map_err(|why| self.unusable(why))?;
        if chunk.has_output() && stream.sink.is_streamed() {
            self.downstream.begin_output();
            *self.until_output = None;
        }
        self.check_reply_size(stream.sink.size())
    }

    /// Sends a streaming client what has come, and accounts for what is kept.
    async fn pass_on(
        &mut self,
        stream: &mut Stream,
        unframed_bytes: usize,
    ) -> Result<(), ApiError> {
        stream.reservation.resize(unframed_bytes + stream.sink.size())?;
        if stream.sink.is_streamed() && !self.downstream.flush() {
            let waiting_since = Instant::now();
            Box::pin(self.deadlines.wait_for_room(
                self.downstream,
                self.slot,
                self.config.timeouts.client,
            ))
            .await?;
            if waiting_since.elapsed() > SLOW_CLIENT_WAIT {
                self.meter.stop_timing();
            }
        }
        Ok(())
    }

    async fn next_for(&mut self, stream: &mut Stream) -> Result<Option<Vec<u8>>, ApiError> {
        if let Sink::Client(filter) = &mut stream.sink
            && filter.is_waiting()
        {
            if let Ok(arrival) =
                Box::pin(tokio::time::timeout(FINISH_CHUNK_TIMEOUT, self.next())).await
            {
                return arrival;
            }
            filter.release(&mut self.downstream.unsent);
            self.downstream.flush();
        }
        self.next().await
    }

    /// `[DONE]` does not prove success, and neither does a body that ends cleanly.
    fn check_finished(&self, stream: &Stream, saw_done: bool) -> Result<(), ApiError> {
        if !stream.has_events {
            self.gateway.telemetry.metrics.count_empty_stream(self.deadlines.upstream.name());
            return Err(self.invalid("sent neither JSON nor a stream with any event in it"));
        }
        if self.meter.is_finished(saw_done) {
            Ok(())
        } else {
            Err(self.cut("before its finish reason"))
        }
    }

    fn cut(&self, place: &str) -> ApiError {
        self.deadlines
            .upstream
            .error(Code::UpstreamStreamCut, format_args!("ended its stream {place}"))
    }
}
