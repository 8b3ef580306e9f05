// What each primitive asks of a layout, and the layouts that its derivatives use.
#pragma once

#include <string>

#include "core/stride/layout.h"

namespace tensor0::stride {

enum class Primitive { copy, update, accumulate, dot, reduce };
inline constexpr const char* kPrimitiveNames[] = {"copy", "update", "accumulate", "dot", "reduce"};

constexpr const char* name_of(Primitive primitive) { return kPrimitiveNames[static_cast<int>(primitive)]; }

// Why `primitive` cannot use `layout`; empty if it can.
const std::string& objection(const Layout& layout, Primitive primitive);

// Whether every element that a record reads is the one that it writes.
bool is_identity(const Layout& layout);

// For accumulate, from the source to the destination of a dot. A record whose destination strides do not nest
// becomes several, which share its coefficient.
std::string writable_text(const Layout& layout);

// For accumulate, from the destination back to the source. A record whose source strides do not nest becomes
// several, which share its coefficient.
std::string transposed_text(const Layout& layout);

// The same records with their reduced axes as plain axes of destination stride 0.
std::string unreduced_text(const Layout& layout);

// From each written element of the destination to itself.
std::string selection_text(const Layout& layout);

}  // namespace tensor0::stride
