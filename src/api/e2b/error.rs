//! Refusals, with the statuses and the shape that the SDKs expect.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::body::Json;
use crate::api::Wording;
use crate::service::{Code, Error};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

pub struct ApiError(pub StatusCode, pub String);

impl ApiError {
    pub fn to_json(&self) -> Value {
        json!({"code": self.0.as_u16(), "message": self.1})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        let status = match error.code {
            Code::InvalidArgument | Code::LimitExceeded => StatusCode::BAD_REQUEST,
            Code::NotFound | Code::Ended => StatusCode::NOT_FOUND,
            Code::Conflict => StatusCode::CONFLICT,
            Code::Forbidden => StatusCode::FORBIDDEN,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::Interrupted | Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self(status, Wording::Commands.error(error).message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(self.to_json())).into_response()
    }
}

pub fn unsupported(what: &str) -> Error {
    Code::InvalidArgument
        .because(format!("cryobox does not support {what}; docs/e2b.md lists what it does"))
}
