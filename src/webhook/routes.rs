//! The routes that the API server calls.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_TYPE, HeaderValue};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use tracing::{Instrument, Level, debug, debug_span, event};

use super::body::{BodyMemoryLimiter, BufferedBody};
use super::envelope::{AdmissionRequest, AdmissionReview, RequestRejection};
use super::review::{ReviewRoute, Reviewer};
use super::review_result::ReviewResult;
use crate::k8s::mutation::AdmissionMode;
use crate::k8s::text::truncate;
use crate::telemetry::metrics::Metrics;

const JSON: HeaderValue = HeaderValue::from_static("application/json");

pub fn build_router(reviewer: Reviewer, metrics: Arc<Metrics>) -> Router {
    let review_route = |route| post(move |state, body| handle_request(route, state, body));
    Router::new()
        .route("/mutate/enforce", review_route(ReviewRoute::Mutate(AdmissionMode::Enforce)))
        .route("/mutate/observe", review_route(ReviewRoute::Mutate(AdmissionMode::Observe)))
        .route("/validate/enforce", review_route(ReviewRoute::Validate(AdmissionMode::Enforce)))
        .route("/validate/observe", review_route(ReviewRoute::Validate(AdmissionMode::Observe)))
        .route("/retain", review_route(ReviewRoute::Retain))
        .route("/canary", review_route(ReviewRoute::Canary))
        .method_not_allowed_fallback((StatusCode::METHOD_NOT_ALLOWED, "this route accepts POST\n"))
        .fallback((
            StatusCode::NOT_FOUND,
            "the routes are /mutate/MODE, /validate/MODE, /retain and /canary\n",
        ))
        .with_state(Arc::new(WebhookState {
            reviewer,
            body_limiter: BodyMemoryLimiter::new(),
            metrics,
        }))
}

struct WebhookState {
    reviewer: Reviewer,
    body_limiter: BodyMemoryLimiter,
    metrics: Arc<Metrics>,
}

impl AsRef<BodyMemoryLimiter> for WebhookState {
    fn as_ref(&self) -> &BodyMemoryLimiter {
        &self.body_limiter
    }
}

async fn handle_request(
    route: ReviewRoute,
    State(state): State<Arc<WebhookState>>,
    body: Result<BufferedBody, RequestRejection>,
) -> Result<Response, RequestRejection> {
    let result = async { state.handle_review(route, body?).await }.await;
    result.inspect_err(|rejection| {
        let (_, reason) = rejection.status_and_label();
        state.metrics.rejected_requests.get_or_create(&[("reason", reason)]).inc();
        debug!(%rejection, "rejected a request");
    })
}

impl WebhookState {
    async fn handle_review(
        &self,
        route: ReviewRoute,
        body: BufferedBody,
    ) -> Result<Response, RequestRejection> {
        let AdmissionReview { uid, request } = AdmissionReview::parse(&body.bytes)?;
        let ReviewResult { response: admission_response, rule, outcome, .. } = match &request {
            Some(request) => {
                let review = self.reviewer.review(route, request);
                let result = review.instrument(debug_span!("review", uid)).await;
                log_review(&uid, request, &result);
                result
            }
            None => {
                debug!(uid, "allowed a review that cannot be parsed");
                ReviewResult::unhandled()
            }
        };
        let response = match admission_response.encode(&uid) {
            Ok(json) => ([(CONTENT_TYPE, JSON)], json).into_response(),
            Err(_) => {
                (StatusCode::INTERNAL_SERVER_ERROR, "cannot encode the response\n").into_response()
            }
        };

        let Metrics { reviews, review_duration, .. } = &*self.metrics;
        let mode = route.mode().name();
        reviews.get_or_create(&[("rule", rule), ("mode", mode), ("outcome", outcome)]).inc();
        let seconds = body.received_at.elapsed().as_secs_f64();
        review_duration.get_or_create(&[("rule", rule)]).observe(seconds);
        drop(request);
        self.body_limiter.recycle_buffer(body);
        Ok(response)
    }
}

fn log_review(
    uid: &str,
    request: &AdmissionRequest,
    ReviewResult { response, rule, outcome, .. }: &ReviewResult,
) {
    // Any client can send a review with fields of any length. No valid name exceeds 253 bytes.
    let truncate_field = |text| truncate(text, 253);
    // tracing requires the level to be a constant.
    macro_rules! log_at {
        ($level:expr) => {
            event!(
                $level,
                uid,
                resource = truncate_field(request.resource.resource),
                namespace = truncate_field(request.namespace),
                name = truncate_field(request.name()),
                operation = truncate_field(request.operation),
                user = truncate_field(request.username()),
                dry_run = request.dry_run,
                rule,
                outcome,
                decision = response.decision,
                "reviewed a write"
            )
        };
    }
    // Reviews without a warning or denial are routine, and can occur thousands of times a minute.
    if response.warnings.is_empty() && response.denial_message.is_none() {
        log_at!(Level::DEBUG);
    } else {
        log_at!(Level::INFO);
    }
}

impl IntoResponse for RequestRejection {
    fn into_response(self) -> Response {
        (self.status_and_label().0, format!("{self}\n")).into_response()
    }
}
