// Exports llama.cpp's `ngram-simple` drafts to ctypes. Without its logging, it needs no other part of `common`.
#include "log.h"
#undef LOG_TMPL
#define LOG_TMPL(...)
#include "ngram-map.cpp"

#include <algorithm>

// Writes up to draft_size tokens that may follow tokens[0..count) to draft, and returns their number.
extern "C" int draft_tokens(const llama_token * tokens, int count, int ngram_size, int draft_size, llama_token * draft) {
    const common_ngram_simple_config config{uint16_t(ngram_size), uint16_t(draft_size)};
    const auto result = common_ngram_simple_draft(config, {tokens, tokens + count - 1}, tokens[count - 1]);
    std::copy(result.begin(), result.end(), draft);
    return result.size();
}
