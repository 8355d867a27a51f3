//! Reads one line of JSON-RPC within its limits, and says what is wrong with a bad one.

use rmcp::model::{ClientJsonRpcMessage, ErrorData, RequestId};
use tokio::io::{AsyncBufRead, AsyncBufReadExt};

use crate::api::check_length;
use crate::service::Error;
use crate::util::json_limits::JsonScanner;
use crate::util::quota::{ByteBudget, ByteReservation};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Default)]
pub struct Line {
    /// Emptied once the line is refused.
    text: Vec<u8>,
    length: usize,
    scanner: JsonScanner,
    refusal: Option<Error>,
    pub reservation: ByteReservation,
}

impl Line {
    /// None at the end of the input.
    pub async fn read(
        input: &mut (impl AsyncBufRead + Unpin),
        budget: &ByteBudget,
    ) -> Option<Self> {
        let mut line = Self::default();
        loop {
            let bytes = input.fill_buf().await.ok()?;
            if bytes.is_empty() {
                return Some(line).filter(|line| line.length > 0);
            }
            let end = memchr::memchr(b'\n', bytes);
            let part = &bytes[..end.unwrap_or(bytes.len())];
            line.append(part, budget);
            let used = part.len() + usize::from(end.is_some());
            input.consume(used);
            if end.is_some() {
                return Some(line);
            }
        }
    }

    pub fn id(&self) -> Option<RequestId> {
        self.scanner.id()
    }

    /// None for a blank line.
    pub fn parse(&self) -> Option<Result<ClientJsonRpcMessage, ErrorData>> {
        if let Some(refusal) = &self.refusal {
            return Some(Err(ErrorData::invalid_request(refusal.to_string(), None)));
        }
        let text = self.text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.text).trim_ascii();
        (!text.is_empty()).then(|| serde_json::from_slice(text).map_err(explain))
    }

    fn append(&mut self, part: &[u8], budget: &ByteBudget) {
        self.length += part.len();
        self.scanner.feed(part);
        let mut check = || {
            check_length(self.length)?;
            self.scanner.check()?;
            self.refusal.clone().map_or(Ok(()), Err)?;
            Ok(budget.grow(&mut self.reservation, self.length)?)
        };
        self.refusal = check().err();
        match self.refusal {
            None => self.text.extend_from_slice(part),
            Some(_) => (self.text, self.reservation) = Default::default(),
        }
    }
}

fn explain(error: serde_json::Error) -> ErrorData {
    if error.is_data() {
        let text = "the line is JSON but not a JSON-RPC 2.0 request or notification";
        return ErrorData::invalid_request(text, None);
    }
    let text = format!("the line is not valid JSON: {error}; send one message a line");
    ErrorData::parse_error(text, None)
}
