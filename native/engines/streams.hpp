// Carries the states of streams from one push to the next.
#pragma once
